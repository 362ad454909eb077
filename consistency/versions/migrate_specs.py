"""Migrates what is stored outside the checkpoints: run specs, questions and effect positions."""

import json
from dataclasses import replace
from typing import Any

from consistency.approvals.addressing import mark_migrated
from consistency.base.graph import node_path
from consistency.base.langgraph_internals.names import interrupt_id_of
from consistency.records.question import Answer, GatePass, Place, Question
from consistency.records.runs.spec import Edit, RunSpec
from consistency.schemas.errors import MigrationFailed, SchemaDrift
from consistency.versions.live_checkpoints import LiveCheckpoints
from consistency.versions.operations import State
from consistency.versions.route import Route, route_to_node, subgraph_route


def with_data_migrated(spec: RunSpec, route: Route, base: State | None) -> RunSpec:
    """Migrate what the client sent. `base` is the thread's state: {} if new, None if unknown."""
    is_whole = base == {} and isinstance(spec.input, dict)
    migrated = replace(
        spec,
        input=route.whole(spec.input) if is_whole else route.update(spec.input, base),
        update=route.update(spec.update, base),
        goto=route.goto(spec.goto, base),
        edit=_migrated_edit(spec.edit, route, base) if spec.edit else None,
    )
    dropped = route.old.get("fields", {}).keys() - route.new["fields"].keys()
    if isinstance(migrated.input, dict) and (lost := dropped & migrated.input.keys()):
        raise SchemaDrift(
            f"The graph has changed since this run was accepted: its input has {min(lost)!r}, "
            "which is not in the state any more. Add versioned(graph, migrations="
            f'{{{route.versions[1]}: [RenameField("{min(lost)}", new_name)]}}) or a RemoveField.'
        )
    return migrated


def with_gates_renamed(spec: RunSpec, route: Route) -> RunSpec:
    def renamed(nodes: list[str] | str | None) -> list[str] | str | None:
        if not isinstance(nodes, list):
            return nodes
        return [node if node in route.new["nodes"] else route.node(node) for node in nodes]

    before, after = renamed(spec.interrupt_before), renamed(spec.interrupt_after)
    return replace(spec, interrupt_before=before, interrupt_after=after)


def with_answers_moved(spec: RunSpec, live: LiveCheckpoints) -> RunSpec:
    root, edit = live.before[0], spec.edit
    if edit and "ns" in edit:
        edit = edit | {"ns": live.moves.get(edit["ns"], edit["ns"])}
    return replace(
        with_gates_renamed(spec, root.route),
        answers=[_answer(each, live) for each in spec.answers],
        passes=[_gate(each, live) for each in spec.passes],
        end_turn=spec.end_turn and _cleared(spec.end_turn, root.route, root.state),
        edit=edit or None,
    )


def moved_question(question: Question, live: LiveCheckpoints) -> Question:
    """The question keeps its id, and an `interrupt()` keeps the value that it showed."""
    place, gate = question.place, question.gate
    task_ids = gate["task_ids"] if gate else [place["task_id"]] if place else []
    moved = [live.tasks[each] for each in task_ids if each in live.tasks]
    if not moved:
        return replace(question, place=place and _place(place, live))
    return replace(
        question,
        nodes=list(dict.fromkeys(task.node for task, _ in moved)),
        value=_shown_at(gate, question.value, live) if gate else question.value,
        place=place and _place(place, live),
        gate=gate and _gate(gate, live),
    )


def moved_position(position: str, route: Route) -> str:
    """Rename the nodes in an effect's position. `effects/places.py` describes the format."""
    place, bracket, inner_effects = position.rpartition("]")
    turn, *levels = json.loads(place + bracket)
    for level in levels:
        old, level[0] = level[0], route.node(level[0])
        route = subgraph_route(route, old) if level is not levels[-1] else route
    return json.dumps([turn, *levels], separators=(",", ":")) + inner_effects


def _migrated_edit(edit: Edit, route: Route, base: State | None) -> Edit:
    """The edit's `ns` was already updated when the thread was migrated."""
    if "ns" in edit:
        outer, names = route_to_node(route, node_path(edit["ns"]))
        route, base = subgraph_route(outer, names[-1]), None
    migrated: Edit = edit | {
        "values": route.update(edit["values"], base),
        "as_node": edit["as_node"] and route.node(edit["as_node"]),
    }
    if "supersteps" in edit:
        migrated["supersteps"] = [
            [(route.update(values, None), route.node(node)) for values, node in step]
            for step in edit["supersteps"]
        ]
    return migrated


def _shown_at(gate: GatePass, shown: Any, live: LiveCheckpoints) -> Any:
    for before, after in zip(live.before, live.after, strict=True):
        if before.ns == gate["ns"] and "pending_action" in before.values:
            return after.values.get("pending_action")
    return shown


def _cleared(fields: State, route: Route, base: State) -> State:
    """Migrate the blanks that a rejection writes. If a conversion refuses them, only rename."""
    try:
        return route.write(fields, base)
    except MigrationFailed:
        return {now: value for name, value in fields.items() if (now := route.field(name))}


def _answer(answer: Answer, live: LiveCheckpoints) -> Answer:
    place = _place(answer["place"], live)
    value = mark_migrated(answer["value"], place.get("crossed"))
    return {**answer, "place": place, "value": value}


def _place(place: Place, live: LiveCheckpoints) -> Place:
    for before in live.before:
        is_here = before.step.record.checkpoint_id == place["checkpoint_id"]
        if is_here and place.get("crossed") != "conversion" and (mark := before.route.crossing):
            place = place | {"crossed": mark}
    if place["task_id"] not in live.tasks:
        return place
    task, decoded = live.tasks[place["task_id"]]
    moved = place | {"ns": decoded.ns, "task_id": task.id}
    if task.id != place["task_id"]:
        moved["resume_id"] = interrupt_id_of(task.ns, place["answered"])
    if decoded.route.asks_again(task.node):
        moved["is_withdrawn"] = True
    return moved


def _gate(gate: GatePass, live: LiveCheckpoints) -> GatePass:
    for before, after in zip(live.before, live.after, strict=True):
        if before.step.record.checkpoint_id == gate["checkpoint_id"]:
            task_ids = [live.tasks[i][0].id for i in gate["task_ids"] if i in live.tasks]
            update = before.route.write(gate["update"], before.state)
            return gate | {"ns": after.ns, "task_ids": task_ids, "update": update}
    return gate
