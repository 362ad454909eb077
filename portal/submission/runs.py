"""From the body of a request to an accepted run."""

from collections.abc import Collection

from langgraph.graph import END

from consistency.base.errors import Invalid
from consistency.operations.runs.accept import NO_RESUME, accept_run
from consistency.records.principal import Principal, Scope
from consistency.records.runs.rows import NewRun, RunRow, Start
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.request_keys import RequestKey
from portal.assistants.presets import apply_preset, find_preset
from portal.deployment import Deployment, deployments
from portal.notices import run_webhooks
from portal.protocol import bodies
from portal.submission import limits


async def prepare_run(
    principal: Principal,
    thread_id: str,
    body: bodies.RunCreate,
    *,
    has_events: bool = True,
    shape: int | None = None,
) -> NewRun:
    """Check the body against the key's scopes and the graph, and build the run.

    This may call a factory, so do not call it in a transaction. `shape` is the id of the graph
    schema that a stored body, such as a cron's, was written for.
    """
    deployment, preset = await find_preset(principal, body.assistant_id)
    command = body.command
    spec = RunSpec(
        input=body.input,
        update=command.update,
        goto=command.targets,
        repeat_effects=body.repeat_effects,
        config=body.config.model_dump(exclude_defaults=True),
        context=body.context,
        interrupt_before=body.interrupt_before or None,
        interrupt_after=body.interrupt_after or None,
        stream_modes=body.stream_mode if has_events else [],
        stream_subgraphs=body.stream_subgraphs,
        is_resumable=body.stream_resumable,
        webhook=body.webhook or "",
    )
    apply_preset(preset, spec)
    if spec.steers:
        principal.require(Scope.STEER, "A command with update or goto")
    if spec.repeat_effects:
        principal.require(Scope.STEER, "repeat_effects")
    lifts_gate = False
    if spec.goto or spec.interrupt_before or spec.interrupt_after:
        lifts_gate = await _check_nodes(deployment, thread_id, spec)
    if lifts_gate:
        principal.require(Scope.STEER, "Leaving out one of the graph's own gates")
    if body.if_not_exists == "create":
        bodies.check_thread_id(thread_id)
    if body.webhook is not None:
        await run_webhooks.admit(principal.client, body.webhook)
    named = body.checkpoint_id or body.checkpoint.checkpoint_id
    await deployment.stamp(thread_id, spec, body.metadata, written_for=shape)
    return NewRun(
        deployment.name,
        spec,
        body.metadata,
        body.multitask_strategy,
        body.after_seconds,
        lifts_gate=lifts_gate,
        preset=preset,
        has_policy=deployment.has_policy,
        start=Start(named, principal.may(Scope.STEER)) if named else None,
    )


async def accept_prepared(
    principal: Principal,
    thread_id: str,
    body: bodies.RunCreate,
    new: NewRun,
    *,
    if_match: list[str] | None = None,
    key: RequestKey | None = None,
) -> RunRow:
    if not body.command.is_answer:
        await limits.admit_run(principal.client)
    return await accept_run(
        principal,
        thread_id,
        new,
        resume=body.command.resume if body.command.is_answer else NO_RESUME,
        may_create_thread=body.if_not_exists == "create",
        if_match=if_match,
        key=key,
        graphs_with_policy=[name for name, each in deployments().items() if each.has_policy],
    )


async def _check_nodes(deployment: Deployment, thread_id: str, spec: RunSpec) -> bool:
    """Refuse a misspelt node, which LangGraph would ignore. Return whether a gate is lifted."""
    lifts_gate = False
    async with deployment.for_reading(thread_id, spec) as graph:
        targets = [each if isinstance(each, str) else each.node for each in spec.goto]
        _check_known("command.goto", targets, {*graph.nodes, END})
        for parameter, given, own in (
            ("interrupt_before", spec.interrupt_before, graph.interrupt_before_nodes),
            ("interrupt_after", spec.interrupt_after, graph.interrupt_after_nodes),
        ):
            if isinstance(given, list):
                _check_known(parameter, given, graph.nodes)
                # A run's gates replace the graph's own.
                lifts_gate |= not set(own).issubset(given)
    return lifts_gate


def _check_known(parameter: str, names: list[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise Invalid(f"{parameter}: the graph has no node {name!r}.")
