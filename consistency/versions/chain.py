"""`versioned`: a graph's version, and the migrations that lead up to it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from consistency.base.graph import Graph
from consistency.base.values.names import note_move
from consistency.schemas.errors import StateTooNew, StateTooOld
from consistency.versions.operations import MoveClass, Operation, RenameField, State, WholeState

Change = Operation | Callable[[State], State]

# Keys in the graph's config, which survives `with_config` and `copy`.
CHAIN = "__interlock_migrations"
# Holds a function that returns the graph, so that a standalone checkpointer can migrate for it.
OWNER = "__interlock_graph"
# A state field of this name is kept equal to the version.
VERSION_FIELD = "schema_version"


@dataclass(frozen=True)
class Chain:
    version: int
    # `steps[n]` migrates from version n to n + 1.
    steps: Mapping[int, Sequence[Operation]]

    @property
    def operations(self) -> list[Operation]:
        return [each for at in sorted(self.steps) for each in self.steps[at]]

    def since(self, stored: int) -> list[tuple[int, Operation]]:
        if stored > self.version:
            raise StateTooNew(
                f"The state is at version {stored}, and this code knows versions up to "
                f"{self.version}. Deploy the newer code again, or run `interlock state undo`."
            )
        if stored < self.version and stored not in self.steps:
            raise StateTooOld(
                f"The state is at version {stored}, and the migrations begin at version "
                f"{min(self.steps, default=self.version)}. Restore the migrations from {stored} on."
            )
        return [(at, each) for at in range(stored, self.version) for each in self.steps[at]]


UNVERSIONED = Chain(1, {})


def versioned(
    graph: Graph | StateGraph[Any, Any, Any, Any],
    migrations: Mapping[int, Change | Sequence[Change]],
    *,
    version: int | None = None,
) -> Graph:
    """`migrations[n]` takes state from version n to n + 1. Unversioned state is version 1."""
    for number in [*migrations, *([] if version is None else [version])]:
        if type(number) is not int or number < 1:
            raise ValueError(f"A version is a whole number from 1 up, not {number!r}.")
    highest = max(migrations, default=0)
    version = version or highest + 1
    if highest >= version:
        raise ValueError(f"Migration {highest} leads past the graph's version, {version}.")
    for number in range(min(migrations, default=version), version):
        if number not in migrations:
            raise ValueError(
                f"There is no migration from version {number} to {number + 1}. "
                f"If nothing needs to change, add `{number}: []`."
            )
    steps = {number: _operations(number, changes) for number, changes in migrations.items()}
    for operations in steps.values():
        for operation in operations:
            if isinstance(operation, MoveClass):
                note_move(operation.old, operation.new)
    compiled = graph.compile() if isinstance(graph, StateGraph) else graph
    notes = {CHAIN: Chain(version, steps), OWNER: lambda: result}
    result: Graph = compiled.with_config(configurable=notes)
    return result


def chain_of(graph: Graph) -> Chain | None:
    chain: Chain | None = (graph.config or {}).get("configurable", {}).get(CHAIN)
    return chain


def family_of(graph: Graph) -> list[Graph]:
    subgraphs = (each for _, each in graph.get_subgraphs(recurse=True))
    return [graph, *(each for each in subgraphs if isinstance(each, Pregel))]


def renamed_fields(graph: Graph) -> list[tuple[str, str]]:
    """The (old, new) names of each renamed field, including those of subgraphs."""
    return [
        (operation.old, operation.new)
        for chain in filter(None, map(chain_of, family_of(graph)))
        for operation in chain.operations
        if isinstance(operation, RenameField)
    ]


def _operations(number: int, changes: Change | Sequence[Change]) -> list[Operation]:
    operations = []
    for change in changes if isinstance(changes, list | tuple) else [changes]:
        if isinstance(change, Operation):
            operations.append(change)
        elif callable(change) and not (
            inspect.isclass(change) or inspect.iscoroutinefunction(change)
        ):
            operations.append(WholeState(change))
        else:
            raise TypeError(
                f"Migration {number} holds {change!r}. Expected an operation such as "
                "AddField(...), or a plain function that takes the state and returns it."
            )
    return operations
