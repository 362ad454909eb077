"""The checkpoints that a thread would carry on from: its head, and those of its live subgraphs."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from consistency.base.graph import Graph, node_path
from consistency.base.langgraph_internals.task_ids import WaitingTask
from consistency.records.graph_schemas import GraphSchema
from consistency.schemas.errors import MigrationFailed, SchemaDrift
from consistency.storage.encoding.steps import Step
from consistency.versions.decoded_step import DecodedStep, decode_stored_step
from consistency.versions.drift import Drift
from consistency.versions.migrate_checkpoint import CheckpointMigration
from consistency.versions.operations import State


@dataclass
class LiveCheckpoints:
    """Outer graphs come before inner ones."""

    before: list[DecodedStep]
    after: list[DecodedStep] = field(default_factory=list)
    # By its old id, each waiting task as it is afterwards, with its stage.
    tasks: dict[str, tuple[WaitingTask, DecodedStep]] = field(default_factory=dict)

    @property
    def migrates(self) -> bool:
        return any(stage.route.migrates for stage in self.before)

    @property
    def moves(self) -> dict[str, str]:
        """By each namespace, what it is afterwards."""
        return {old.ns: new.ns for old, new in zip(self.before, self.after, strict=True)}

    def migrate(self) -> None:
        if not self.migrates:
            self.after = self.before
            return
        outer: dict[str, State] = {}
        for stage in self.before:
            parent = _parent_of(stage.ns, outer)
            migration = CheckpointMigration(
                stage, self._moved(stage.ns, stage), outer.get(parent, {}) if stage.ns else {}
            )
            after = migration.after()
            if parents := after.metadata.get("parents"):
                moved = {self._moved(ns, stage): each for ns, each in parents.items()}
                after = replace(after, metadata=after.metadata | {"parents": moved})
            outer[stage.ns] = migration.base
            self.after.append(after)
            self.tasks |= {old: (task, after) for old, task in migration.tasks.items()}

    def _moved(self, ns: str, stage: DecodedStep) -> str:
        """The namespace under its new node names and task ids."""
        names, parts = iter(stage.route.path), []
        for part in ns.split("|") if ns else ():
            _, colon, task_id = part.partition(":")
            name = part if part.isdigit() else next(names)
            new_id = self.tasks[task_id][0].id if task_id in self.tasks else task_id
            parts.append(name + colon + new_id)
        return "|".join(parts)

    def check(self, supplied: Collection[str] = ()) -> None:
        """`supplied` are the fields that the run's own input is about to write."""
        problems = [
            f"In subgraph {node_path(before.ns)!r}: {problem}" if before.ns else problem
            for before, after in zip(self.before, self.after, strict=True)
            for problem in Drift(before, after, () if before.ns else supplied).problems()
        ]
        if problems and self.migrates:
            raise MigrationFailed(
                " ".join(["The migrated state does not fit the graph.", *problems])
            )
        if problems:
            raise SchemaDrift(" ".join(["The graph has changed under this thread.", *problems]))


async def open_live_checkpoints(
    head: Step, namespaces: list[str], graph: Graph, schema: GraphSchema
) -> LiveCheckpoints:
    stages = {"": await decode_stored_step(head, graph, schema)}
    for ns in sorted(namespaces, key=len):
        parent = stages[_parent_of(ns, stages)]
        unfinished = [task.ns for task in parent.tasks if task.id not in parent.finished]
        # With no task id in its name, it belongs to a subgraph that keeps its state between calls.
        if ":" not in ns or any(f"{ns}|".startswith(f"{each}|") for each in unfinished):
            for step in await head.source.newest(head.thread, ns, 1):
                stages[ns] = await decode_stored_step(step, graph, schema)
    return LiveCheckpoints(list(stages.values()))


def _parent_of(ns: str, known: Collection[str]) -> str:
    """A task's second subgraph is named after its first, with a number. They are siblings."""
    parts = ns.split("|")
    parts = parts[:-2] if parts[-1].isdigit() else parts[:-1]
    while parts and "|".join(parts) not in known:
        parts.pop()
    return "|".join(parts)
