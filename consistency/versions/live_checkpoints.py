"""The checkpoints that a thread would resume from: its head, and those of its live subgraphs."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from consistency.base.graph import Graph, node_path
from consistency.base.langgraph_internals.namespaces import is_live, parent_among, renamed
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
    # Maps each waiting task's old id to the migrated task and its migrated step.
    tasks: dict[str, tuple[WaitingTask, DecodedStep]] = field(default_factory=dict)

    @property
    def migrates(self) -> bool:
        return any(decoded.route.migrates for decoded in self.before)

    @property
    def moves(self) -> dict[str, str]:
        """Maps each old namespace to the migrated one."""
        return {old.ns: new.ns for old, new in zip(self.before, self.after, strict=True)}

    def migrate(self) -> None:
        if not self.migrates:
            self.after = self.before
            return
        outer: dict[str, State] = {}
        new_ids: dict[str, str] = {}
        for decoded in self.before:
            around = outer.get(parent_among(decoded.ns, outer), {}) if decoded.ns else {}
            path = decoded.route.path
            migration = CheckpointMigration(decoded, renamed(decoded.ns, path, new_ids), around)
            after = migration.after()
            if parents := after.metadata.get("parents"):
                moved = {renamed(ns, path, new_ids): each for ns, each in parents.items()}
                after = replace(after, metadata=after.metadata | {"parents": moved})
            outer[decoded.ns] = migration.base
            self.after.append(after)
            self.tasks |= {old: (task, after) for old, task in migration.tasks.items()}
            new_ids |= {old: task.id for old, task in migration.tasks.items()}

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
    by_ns = {"": await decode_stored_step(head, graph, schema)}
    for ns in sorted(namespaces, key=len):
        parent = by_ns[parent_among(ns, by_ns)]
        unfinished = [task.ns for task in parent.tasks if task.id not in parent.finished]
        if is_live(ns, unfinished):
            for step in await head.source.newest(head.thread, ns, 1):
                by_ns[ns] = await decode_stored_step(step, graph, schema)
    return LiveCheckpoints(list(by_ns.values()))
