"""What a run takes from its assistant."""

import contextlib
from typing import Any

from consistency.base.errors import NotFound
from consistency.records.principal import Principal
from consistency.records.runs.spec import RunSpec
from portal.assistants.rows import details_of, find_assistant
from portal.deployment import Deployment, find_deployment


async def find_preset(principal: Principal, name: str) -> tuple[Deployment, RunSpec]:
    """The graph, and a spec that holds only the assistant's settings."""
    with contextlib.suppress(NotFound):
        return find_deployment(name), RunSpec(client=principal.client)
    assistant = await find_assistant(principal, name)
    details = details_of(assistant)
    return find_deployment(assistant.graph_id), RunSpec(
        client=principal.client,
        assistant_id=assistant.assistant_id if assistant.details else None,
        config=details["config"],
        context=details["context"] or None,
    )


def apply_preset(preset: RunSpec, spec: RunSpec) -> None:
    """The run's own settings win, key by key."""
    spec.client, spec.assistant_id = preset.client, preset.assistant_id
    spec.context = _merged(preset.context, spec.context)
    spec.config = preset.config | {
        section: _merged(preset.config.get(section), given)
        for section, given in spec.config.items()
    }


def _merged(saved: Any, given: Any) -> Any:
    if isinstance(saved, dict) and isinstance(given, dict):
        return saved | given
    return saved if given is None else given
