"""What changed between two graph schemas. `drift.py` decides whether that harms a thread."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from consistency.base.graph import Graph, Json
from consistency.base.langgraph_internals.names import JOIN
from consistency.base.langgraph_internals.task_ids import join_of
from consistency.base.spelling import closest_match
from consistency.records.graph_schemas import GraphSchema
from consistency.schemas.errors import StateMismatch
from consistency.versions.drift import are_shifted
from consistency.versions.route import Route, root_route, subgraph_route
from consistency.versions.types import expanded, is_needed, type_name

HARMLESS, COVERED, RISKY = "harmless", "covered", "risky"


@dataclass(frozen=True)
class Difference:
    text: str
    # HARMLESS, COVERED by a migration, or RISKY: the threads that it affects would be refused.
    verdict: str
    # The migration operation that would make those threads fit.
    fix: str = ""
    subgraph: str = ""


def differences(graph: Graph, old: GraphSchema, new: GraphSchema) -> list[Difference]:
    try:
        return list(_in_graph(root_route(graph, old, new)))
    except StateMismatch as mismatch:
        return [Difference(str(mismatch), RISKY)]


def _in_graph(route: Route) -> Iterator[Difference]:
    for each in (*_fields(route), *_nodes(route)):
        yield replace(each, subgraph="|".join(route.path))
    for node in route.old["subgraphs"]:
        inner = subgraph_route(route, node)
        if inner.new:
            yield from _in_graph(inner)
        else:
            yield Difference("The subgraph is gone", RISKY, subgraph="|".join(inner.path))


def _fields(route: Route) -> Iterator[Difference]:
    old, new = route.old["fields"], route.new["fields"]
    added = sorted(new.keys() - set(map(route.field, old)))
    for name, was in sorted(old.items()):
        now = route.field(name)
        if now is None:
            yield Difference(f"Field {name!r} is removed", COVERED)
        elif now not in new:
            new_name = closest_match(now, added)
            fix = f'RenameField("{now}", "{new_name}") or ' if new_name else ""
            yield _risk(route, f"Field {now!r} is removed", f'{fix}RemoveField("{now}")')
        else:
            if now != name:
                yield Difference(f"Field {name!r} is renamed to {now!r}", COVERED)
            yield from _kept_field(route, now, was, new[now])
    for name in added:
        text = f"Field {name!r} is new: {type_name(new[name]['type'])}"
        if route.adds(name):
            yield Difference(text, COVERED)
        elif is_needed(new[name]):
            yield _risk(route, f"{text}, required", f'AddField("{name}", default)')
        else:
            yield Difference(text, HARMLESS)


def _kept_field(route: Route, name: str, old: Json, new: Json) -> Iterator[Difference]:
    was, now = type_name(old["type"]), type_name(new["type"])
    if route.converts(name):
        types = f" from {was} to {now}" if was != now else ""
        yield Difference(f"Field {name!r} is converted{types}", COVERED)
    elif expanded(old["type"], route.old_classes) != expanded(new["type"], route.new_classes):
        if was == now:
            text = f"Field {name!r} holds a class that has changed or moved: {now}"
        else:
            text = f"Field {name!r} was {was} and is {now}"
        if _is_widened(route, old["type"], new["type"]):
            yield Difference(text, HARMLESS)
        else:
            yield _risk(route, text, f'ConvertField("{name}", convert)')
    if is_needed(new) and not is_needed(old) and not route.adds(name):
        yield _risk(route, f"Field {name!r} is required now", f'AddField("{name}", default)')
    if (old["reducer"], old["channel"]) != (new["reducer"], new["channel"]):
        was, now = (each["reducer"] or each["channel"] for each in (old, new))
        yield Difference(f"Field {name!r} was merged by {was} and is now merged by {now}", RISKY)


def _is_widened(route: Route, old: Json, new: Json) -> bool:
    def options(described: Json, classes: Json) -> list[tuple[Json, Json]]:
        members = described["args"] if described["type"] == "union" else [described]
        return [expanded(each, classes) for each in members]

    allowed = options(new, route.new_classes)
    return new["type"] == "any" or all(each in allowed for each in options(old, route.old_classes))


def _nodes(route: Route) -> Iterator[Difference]:
    old, new = route.old["nodes"], route.new["nodes"]
    added = sorted(new.keys() - set(map(route.node, old)))
    for name, was in sorted(old.items()):
        now = route.node(name)
        if now not in new:
            fix = f'RenameNode("{now}", "{closest_match(now, added) or "its_successor"}")'
            yield Difference(f"Node {now!r} is removed", RISKY, fix)
            continue
        if now != name:
            yield Difference(f"Node {name!r} is renamed to {now!r}", COVERED)
        if _joins(was, route) != _joins(new[now]):
            yield Difference(f"The joins that lead to node {now!r} have changed", RISKY)
        if was.get("questions", []) != new[now].get("questions", []):
            text = f"Node {now!r} asks other questions"
            if route.asks_again(now):
                yield Difference(text, COVERED)
            elif are_shifted(was.get("questions", []), new[now].get("questions", [])):
                yield Difference(text, RISKY, f'AskAgain("{now}")')
            else:
                yield Difference(f"Node {now!r} words its questions differently", HARMLESS)
    yield from (Difference(f"Node {name!r} is new", HARMLESS) for name in added)


def _joins(node: Json, route: Route | None = None) -> list[list[str]]:
    sources = [join_of(each)[0] for each in node["triggers"] if each.startswith(JOIN)]
    return sorted([route.node(name) if route else name for name in each] for each in sources)


def _risk(route: Route, text: str, fix: str) -> Difference:
    """Suggests no fix if a migration is a plain function, which may already handle the change."""
    return Difference(text, RISKY, "" if route.has_function else fix)
