"""Imports one thread of a source into a deployed graph."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

from consistency.base.errors import Invalid, NotFound
from consistency.base.graph import Graph
from consistency.operations.threads import converting
from consistency.operations.threads.exporting import Export
from consistency.operations.threads.importing import import_thread, is_imported
from consistency.records.graph_schemas import GraphSchema
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.rows import create_thread
from consistency.storage.objects.history import History
from consistency.versions.inferred_schema import schema_at
from portal.deployment import Deployment, find_deployment
from portal.protocol.bodies import check_thread_id


class Result(StrEnum):
    IMPORTED = "imported"
    WAITING = "imported and waiting in the inbox"
    PRESENT = "already here"
    FAILED = "failed"


@dataclass
class Importer:
    client: int
    by: str
    # None means the graph that each exported file names.
    deployment: Deployment | None
    # `--state-version`: a number, "current" or None. A checkpointer does not record the version.
    version: int | str | None
    # The `config` and `context` for a graph factory, and for runs that resume the threads.
    settings: dict[str, Any]

    async def from_file(self, path: str) -> Result:
        export = Export.load(Path(path).read_bytes(), path)
        check_thread_id(export.thread_id)
        if await is_imported(self.client, export.thread_id, History(export.rows).head_id()):
            return Result.PRESENT
        if not export.rows.checkpoints:
            await create_thread(self.client, export.thread_id, export.metadata)
            return Result.IMPORTED
        deployment = self.deployment or find_deployment(export.graph_id)
        spec = self._spec(deployment)
        async with deployment.for_reading(export.thread_id, spec) as graph:
            schema = deployment.schema_of(graph)
            return _result(await import_thread(self.client, export, graph, schema, spec, self.by))

    async def from_saver(self, saver: converting.Saver, name: str) -> Result:
        assert self.deployment
        thread_id = check_thread_id(str(name))
        head = await converting.head_of(saver, name)
        if head is None:
            raise NotFound("The source has no such thread.")
        if await is_imported(self.client, thread_id, head.checkpoint["id"]):
            return Result.PRESENT
        found = list(map(converting.with_answers_addressed, await converting.listed(saver, name)))
        spec = self._spec(self.deployment)
        async with self.deployment.for_reading(thread_id, spec) as graph:
            schema = self.deployment.schema_of(graph)
            rows = converting.as_rows(found, self._source_schema(graph, schema))
            began = datetime.fromisoformat(found[0].checkpoint["ts"])
            export = Export(thread_id, rows, created_at=began)
            check = partial(converting.check_same, found=found)
            return _result(
                await import_thread(self.client, export, graph, schema, spec, self.by, check)
            )

    def _spec(self, deployment: Deployment) -> RunSpec:
        return RunSpec(client=self.client, assistant_id=deployment.assistant_id, **self.settings)

    def _source_schema(self, graph: Graph, schema: GraphSchema) -> GraphSchema:
        if self.version is None and schema.generation > 1:
            raise Invalid(
                "The graph has migrations, and the source does not say which were applied. "
                "Give --state-version: 1 for none, `current` for all."
            )
        if not isinstance(self.version, int):
            return schema
        if self.version > schema.version:
            raise Invalid(f"--state-version: the graph is only at version {schema.version}.")
        return schema_at(self.version, graph, schema)


def _result(is_waiting: bool) -> Result:
    return Result.WAITING if is_waiting else Result.IMPORTED
