"""The parts of a run's spec that pass a client's keys to a graph, and the keys that each takes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from langgraph.channels import BaseChannel
from langgraph.constants import START
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel
from langgraph.types import Command, Send

from consistency.base.graph import Graph
from consistency.base.langgraph_internals.compiled_graphs import runnable_of
from consistency.base.langgraph_internals.names import ROOT
from consistency.records.runs.spec import Edit, RunSpec
from consistency.schemas.annotations import kind_of, members_of
from consistency.versions.chain import family_of

# Values that are written as one of these nodes count as the graph's input.
INPUT_NODES = (START, "__input__")


@dataclass(frozen=True)
class InputTarget:
    # The name of the request's parameter, such as "input" or "command.update".
    parameter: str
    sent: Any
    graph: Graph
    # The accepted keys. None if the graph's code gets the whole value and declares no keys.
    taken: Collection[str] | None

    @property
    def keys(self) -> list[str]:
        """The sent keys that have a value. Clients send null for what they leave unset."""
        pairs = self.sent.items() if isinstance(self.sent, Mapping) else self.sent
        return [key for key, value in pairs if value is not None] if _are_pairs(pairs) else []


def input_targets(spec: RunSpec, graph: Graph, *, is_placed: bool) -> Iterator[InputTarget]:
    """`is_placed` says that an edit's namespace is known. Until then, any subgraph may be meant."""
    if isinstance(spec.input, Mapping):
        yield InputTarget("input", spec.input, graph, input_keys(graph))
    if spec.steers:
        yield from _of_command(Command(update=spec.update, goto=spec.goto), graph)
    if spec.edit:
        is_for_root = is_placed and not (spec.fork or spec.edit.get("ns"))
        yield from _of_edit(spec.edit, [graph] if is_for_root else family_of(graph))


def state_keys(graph: Graph) -> set[str] | None:
    """None for a graph whose state is one value, or that has no state."""
    if isinstance(graph, CompiledStateGraph) and ROOT not in graph.channels:
        return set(graph.builder.channels)
    return None


def input_keys(graph: Graph) -> set[str] | None:
    if isinstance(graph, CompiledStateGraph):
        fields = state_keys(graph)
        return fields and fields & graph.builder.schemas[graph.builder.input_schema].keys()
    if not isinstance(graph.input_channels, str):
        return set(graph.input_channels)
    # The functional API keeps the type of its function's parameter here.
    channel = graph.channels[graph.input_channels]
    return _declared_by(channel.ValueType) if isinstance(channel, BaseChannel) else None


def _of_command(command: Command[Any], graph: Graph) -> Iterator[InputTarget]:
    yield InputTarget("command.update", command.update, graph, state_keys(graph))
    for send in command.goto if isinstance(command.goto, list | tuple) else [command.goto]:
        if isinstance(send, Send) and isinstance(send.arg, Mapping) and send.node in graph.nodes:
            yield _of_send(send, graph)


def _of_send(send: Send, graph: Graph) -> InputTarget:
    parameter, node = "command.goto.input", runnable_of(graph.nodes[send.node])
    if isinstance(node, Pregel):
        return InputTarget(parameter, send.arg, node, input_keys(node))
    taken = None
    if isinstance(graph, CompiledStateGraph) and (spec := graph.builder.nodes.get(send.node)):
        # A node with no input schema of its own defaults to the state's, which a `Send` ignores.
        is_own = spec.input_schema is not graph.builder.state_schema
        taken = _declared_by(spec.input_schema) if is_own else None
    return InputTarget(parameter, send.arg, graph, taken)


def _of_edit(edit: Edit, graphs: list[Graph]) -> Iterator[InputTarget]:
    root = graphs[0]
    updates = [("values", edit["values"], edit["as_node"], graphs)]
    updates += [
        ("supersteps", values, node, [root])
        for step in edit.get("supersteps", ())
        for values, node in step
    ]
    for parameter, values, node, candidates in updates:
        if isinstance(values, Command):
            yield from _of_command(values, root)
        elif isinstance(values, Mapping):
            known = [(input_keys if node in INPUT_NODES else state_keys)(g) for g in candidates]
            taken = None if None in known else {key for keys in known for key in keys or ()}
            yield InputTarget(parameter, values, root, taken)


def _declared_by(schema: Any) -> set[str] | None:
    """The keys of a TypedDict. None for any other type."""
    return set(members_of(schema)) if kind_of(schema) == "typeddict" else None


def _are_pairs(items: Any) -> bool:
    return isinstance(items, Collection) and all(
        isinstance(each, list | tuple) and len(each) == 2 and isinstance(each[0], str)
        for each in items
    )
