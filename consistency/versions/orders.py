"""Migrates what waits outside the checkpoints: runs' orders, questions and effects' positions."""

import json
from dataclasses import replace
from typing import Any

from consistency.approvals.addressing import having_crossed
from consistency.approvals.question import Answer, GatePass, Place, Question
from consistency.graph import node_path
from consistency.langgraph_private import interrupt_id_of
from consistency.runs.order import Edit, Order
from consistency.versions.errors import MigrationFailed, SchemaDrift
from consistency.versions.frontier import Frontier
from consistency.versions.operations import State
from consistency.versions.route import Route, route_to_node, subgraph_route


def with_data_migrated(order: Order, route: Route, base: State | None) -> Order:
    """What the client sent. An empty `base` is a thread with no state, and None an unknown one."""
    is_whole = base == {} and isinstance(order.input, dict)
    migrated = replace(
        order,
        input=route.whole(order.input) if is_whole else route.update(order.input, base),
        update=route.update(order.update, base),
        goto=route.goto(order.goto, base),
        edit=_migrated_edit(order.edit, route, base) if order.edit else None,
    )
    dropped = route.old.get("fields", {}).keys() - route.new["fields"].keys()
    if isinstance(migrated.input, dict) and (lost := dropped & migrated.input.keys()):
        raise SchemaDrift(
            f"The graph has changed since this run was accepted: its input has {min(lost)!r}, "
            "which is not in the state any more. Add versioned(graph, migrations="
            f'{{{route.versions[1]}: [RenameField("{min(lost)}", new_name)]}}) or a RemoveField.'
        )
    return migrated


def with_gates_renamed(order: Order, route: Route) -> Order:
    def renamed(nodes: list[str] | str | None) -> list[str] | str | None:
        if not isinstance(nodes, list):
            return nodes
        return [node if node in route.new["nodes"] else route.node(node) for node in nodes]

    before, after = renamed(order.interrupt_before), renamed(order.interrupt_after)
    return replace(order, interrupt_before=before, interrupt_after=after)


def with_answers_moved(order: Order, frontier: Frontier) -> Order:
    root = frontier.before[0]
    return replace(
        with_gates_renamed(order, root.route),
        answers=[_answer(each, frontier) for each in order.answers],
        passes=[_gate(each, frontier) for each in order.passes],
        end_turn=order.end_turn and _cleared(order.end_turn, root.route, root.state),
        edit=_moved_edit(order.edit, frontier) if order.edit else None,
    )


def moved_question(question: Question, frontier: Frontier) -> Question:
    """It keeps its id, and an `interrupt()` keeps the value that it showed."""
    place, gate = question.place, question.gate
    task_ids = gate["task_ids"] if gate else [place["task_id"]] if place else []
    moved = [frontier.tasks[each] for each in task_ids if each in frontier.tasks]
    if not moved:
        return replace(question, place=place and _place(place, frontier))
    return replace(
        question,
        nodes=list(dict.fromkeys(task.node for task, _ in moved)),
        value=_shown_at(gate, question.value, frontier) if gate else question.value,
        place=place and _place(place, frontier),
        gate=gate and _gate(gate, frontier),
    )


def moved_position(position: str, route: Route) -> str:
    """See `effects/places.py` for the form."""
    place, bracket, inner_effects = position.rpartition("]")
    turn, *levels = json.loads(place + bracket)
    for level in levels:
        old, level[0] = level[0], route.node(level[0])
        route = subgraph_route(route, old) if level is not levels[-1] else route
    return json.dumps([turn, *levels], separators=(",", ":")) + inner_effects


def _migrated_edit(edit: Edit, route: Route, base: State | None) -> Edit:
    """Its `ns` has already been moved, along with the thread."""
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


def _moved_edit(edit: Edit, frontier: Frontier) -> Edit:
    return edit | {"ns": frontier.moves.get(edit["ns"], edit["ns"])} if "ns" in edit else edit


def _shown_at(gate: GatePass, shown: Any, frontier: Frontier) -> Any:
    for before, after in zip(frontier.before, frontier.after, strict=True):
        if before.ns == gate["ns"] and "pending_action" in before.values:
            return after.values.get("pending_action")
    return shown


def _cleared(fields: State, route: Route, base: State) -> State:
    """What a rejection at a gate writes. It holds no old value, so a conversion may refuse it."""
    try:
        return route.write(fields, base)
    except MigrationFailed:
        return {now: value for name, value in fields.items() if (now := route.field(name))}


def _answer(answer: Answer, frontier: Frontier) -> Answer:
    place = _place(answer["place"], frontier)
    value = having_crossed(answer["value"], place.get("crossed"))
    return {**answer, "place": place, "value": value}


def _place(place: Place, frontier: Frontier) -> Place:
    for before in frontier.before:
        is_here = before.step.record.checkpoint_id == place["checkpoint_id"]
        if is_here and place.get("crossed") != "conversion" and (mark := before.route.crossing):
            place = place | {"crossed": mark}
    if place["task_id"] not in frontier.tasks:
        return place
    task, stage = frontier.tasks[place["task_id"]]
    moved = place | {"ns": stage.ns, "task_id": task.id}
    if task.id != place["task_id"]:
        moved["resume_id"] = interrupt_id_of(task.ns, place["answered"])
    if stage.route.asks_again(task.node):
        moved["is_withdrawn"] = True
    return moved


def _gate(gate: GatePass, frontier: Frontier) -> GatePass:
    for before, after in zip(frontier.before, frontier.after, strict=True):
        if before.step.record.checkpoint_id == gate["checkpoint_id"]:
            task_ids = [frontier.tasks[i][0].id for i in gate["task_ids"] if i in frontier.tasks]
            update = before.route.write(gate["update"], before.state)
            return gate | {"ns": after.ns, "task_ids": task_ids, "update": update}
    return gate
