"""Where a graph's nodes and edges go, for `parts/picture.html`."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from fast_sugiyama import from_edges
from langgraph.graph import END, START

from consistency.base.graph import Graph

MOST_NODES = 100
LONGEST_LABEL = 20
# In pixels. The labels are set in a monospaced face.
CHARACTER, BOX_HEIGHT, ROW, GAP, MARGIN = 7.3, 30, 62, 22, 30
# What the layout puts between rows, and between the centres of neighbours.
UNIT = 100
# The room that an edge takes as it passes a row, as a share of a node's.
LANE = 0.15

Point = tuple[float, float]
Pair = tuple[str, str]


@dataclass(frozen=True)
class Box:
    name: str
    label: str
    x: int
    y: int
    width: int

    @property
    def is_terminal(self) -> bool:
        return self.name in (START, END)

    @property
    def left(self) -> int:
        return self.x - self.width // 2

    @property
    def top(self) -> int:
        return self.y - BOX_HEIGHT // 2


@dataclass(frozen=True)
class Arrow:
    source: str
    target: str
    is_conditional: bool
    path: str
    # The path runs down the page, so the head of an edge that loops back is at its start.
    is_upward: bool


@dataclass(frozen=True)
class Picture:
    boxes: list[Box]
    arrows: list[Arrow]
    left: int
    width: int
    height: int


_pictures: dict[int, Picture] = {}


async def picture_of(graph: Graph, schema_id: int) -> Picture | None:
    """None if the graph has too many nodes for a readable picture."""
    if len(graph.nodes) > MOST_NODES:
        return None
    if schema_id not in _pictures:
        # LangGraph finds the edges by simulating a run, which is too slow to repeat.
        edges = tuple((e.source, e.target, e.conditional) for e in (await graph.aget_graph()).edges)
        _pictures[schema_id] = draw(tuple(graph.nodes), edges)
    return _pictures[schema_id]


def draw(nodes: tuple[str, ...], edges: tuple[tuple[str, str, bool], ...]) -> Picture:
    names = list(dict.fromkeys([START, *nodes, *(name for e in edges for name in e[:2])]))
    labels = {name: _label(name) for name in names}
    widths = {name: round(len(label) * CHARACTER) + 24 for name, label in labels.items()}
    downward = _without_cycles(names, [edge[:2] for edge in edges])
    centres, routes = _layout(downward, max(widths.values()) + GAP)
    arrows = []
    for source, target, is_conditional in edges:
        is_upward = source != target and (source, target) not in routes
        if source == target:
            x, y = centres[source][0] + widths[source] / 2, centres[source][1]
            path = f"M{x:.0f},{y - 8:.0f} c26,-12 26,28 0,16"
        else:
            is_two_way = any(edge[:2] == (target, source) for edge in edges)
            route = routes[(target, source) if is_upward else (source, target)]
            path = _curve(route, (8 if is_upward else -8) * is_two_way)
        arrows.append(Arrow(source, target, is_conditional, path, is_upward))
    boxes = [
        Box(name, labels[name], round(centres[name][0]), round(centres[name][1]), widths[name])
        for name in names
        if name in centres
    ]
    sides = [
        x + side * widths.get(name, 0) / 2 for name, (x, _) in centres.items() for side in (-1, 1)
    ]
    left, right = round(min(sides)) - MARGIN, round(max(sides)) + MARGIN
    return Picture(boxes, arrows, left, right - left, max(box.y for box in boxes) + BOX_HEIGHT)


def _label(name: str) -> str:
    if name in (START, END):
        return name.strip("_")
    return name if len(name) <= LONGEST_LABEL else f"{name[:8]}…{name[-11:]}"


def _without_cycles(names: list[str], edges: list[Pair]) -> list[Pair]:
    """Reverses edges that loop back. The library's own choice may not put the start on top."""
    targets = defaultdict(list)
    for source, target in edges:
        targets[source].append(target)
    kept: dict[Pair, None] = {}
    seen: set[str] = set()

    def visit(path: list[str]) -> None:
        seen.add(name := path[-1])
        for target in targets[name]:
            if target != name:
                kept[(target, name) if target in path else (name, target)] = None
            if target not in seen:
                visit([*path, target])

    visit([START])
    # A node that only `Send` or `Command` reaches is placed by an invisible edge from the start.
    for name in names:
        if name not in seen:
            kept[START, name] = None
            visit([START, name])
    return list(kept) or [(START, END)]


def _layout(edges: list[Pair], column: float) -> tuple[dict[Any, Point], dict[Pair, list[Point]]]:
    """Each node's centre and each edge's route. The library names waypoints with integers."""
    layouts: Any = from_edges(edges, vertex_spacing=UNIT, dummy_vertices=True, dummy_size=LANE)
    ((placed, _, _, segments),) = layouts
    top = max(y for _, (_, y) in placed)
    centres = {
        name: (x / UNIT * column, (top - y) / UNIT * ROW + BOX_HEIGHT) for name, (x, y) in placed
    }
    onward = {source: target for source, target in segments if isinstance(source, int)}
    routes = {}
    for source, target in segments:
        if isinstance(source, str):
            route = [source, target]
            while route[-1] in onward:
                route.append(onward[route[-1]])
            routes[source, route[-1]] = [centres[each] for each in route]
    return centres, routes


def _curve(route: list[Point], shift: int) -> str:
    """Straight down through each row that it passes, and bending only between rows."""
    half = BOX_HEIGHT / 2
    parts = [f"M{route[0][0] + shift:.0f},{route[0][1] + half:.0f}"]
    for (x0, y0), (x1, y1) in pairwise((x + shift, y) for x, y in route):
        bend = y0 + half + 18
        parts.append(f"V{y0 + half + 4:.0f} C{x0:.0f},{bend:.0f} {x1:.0f},{bend - 4:.0f}")
        parts.append(f"{x1:.0f},{y1 - half - 5:.0f} V{y1 - half:.0f}")
    return " ".join(parts)
