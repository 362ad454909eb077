"""Which nodes can run in the same step."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from langgraph.graph import StateGraph

from portal.review.results import Target

# The ways in which an edge can go. One inner list is chosen, and all its targets start together.
Choice = list[list[Target]]


def simultaneous(
    builder: StateGraph[Any, Any, Any, Any], choices: dict[str, list[Choice]]
) -> set[tuple[str, str]]:
    """Sorted pairs of nodes. A node that gets several `Send`s at once is paired with itself."""
    ways: dict[str, list[Choice]] = defaultdict(list, {k: list(v) for k, v in choices.items()})
    joins: dict[str, set[str]] = defaultdict(set)
    for start, end in builder.edges:
        ways[start].append([[Target(end)]])
    for starts, end in builder.waiting_edges:
        joins[end].update(starts)
        for start in starts:
            ways[start].append([[Target(end)]])
    after = {name: {each.node for way in ways[name] for each in _all(way)} for name in list(ways)}

    def waits_for(name: str, other: str) -> bool:
        if name not in builder.nodes or (builder.nodes[name].defer and name != other):
            return True
        return name != other and not joins[name].isdisjoint(_reached(other, after, name))

    pairs: set[tuple[str, str]] = set()
    unvisited = [pair for each in ways.values() for pair in _started_together(each)]
    while unvisited:
        first, second = sorted(unvisited.pop())
        if (first, second) in pairs or waits_for(first, second) or waits_for(second, first):
            continue
        pairs.add((first, second))
        if first != second:
            following = itertools.product(after.get(first, ()), after.get(second, ()))
            unvisited += [(one, other) for one, other in following if one != other]
    return pairs


def _started_together(ways: list[Choice]) -> Iterator[tuple[str, str]]:
    pairs = [
        pair
        for first, second in itertools.combinations(ways, 2)
        for pair in itertools.product(_all(first), _all(second))
    ]
    for group in itertools.chain(*ways):
        pairs += itertools.combinations(group, 2)
        pairs += [(each, each) for each in group if each.is_repeated]
    for one, other in pairs:
        # Two edges to one node run it once. Two `Send`s run it twice.
        if one.node != other.node or one.is_sent or other.is_sent:
            yield one.node, other.node


def _all(choice: Choice) -> list[Target]:
    return list(itertools.chain(*choice))


def _reached(start: str, after: dict[str, set[str]], avoiding: str) -> set[str]:
    reached, unvisited = set(), [start]
    while unvisited:
        if (name := unvisited.pop()) not in reached and name != avoiding:
            reached.add(name)
            unvisited += after.get(name, ())
    return reached
