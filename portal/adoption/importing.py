"""Imports one thread of a source into a deployed graph."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

from consistency.archive import converting
from consistency.archive.adopting import adopt, is_adopted
from consistency.archive.exporting import Export
from consistency.checkpoints.shapes import Shape
from consistency.graph import Graph
from consistency.objects.history import History
from consistency.refusals import Invalid, NotFound
from consistency.runs.order import Order
from consistency.threads.rows import create_thread
from consistency.versions.earlier import shape_at
from portal.api.bodies import check_thread_id
from portal.deployment import Deployment, find_deployment


class Result(StrEnum):
    IMPORTED = "imported"
    WAITING = "imported and waiting in the inbox"
    PRESENT = "already here"
    FAILED = "failed"


@dataclass
class Importer:
    client: int
    by: str
    # None for that which an exported thread names.
    deployment: Deployment | None
    # Of the state in a checkpointer, which does not record it: a number, "current", or unsaid.
    version: int | str | None
    # `config` and `context`, for a factory and for the runs that answer its questions.
    settings: dict[str, Any]

    async def from_file(self, path: str) -> Result:
        export = Export.load(Path(path).read_bytes(), path)
        check_thread_id(export.thread_id)
        if await is_adopted(self.client, export.thread_id, History(export.rows).head_id()):
            return Result.PRESENT
        if not export.rows.checkpoints:
            await create_thread(self.client, export.thread_id, export.metadata)
            return Result.IMPORTED
        deployment = self.deployment or find_deployment(export.graph_id)
        order = self._order(deployment)
        async with deployment.for_reading(export.thread_id, order) as graph:
            shape = deployment.shape_of(graph)
            return _result(await adopt(self.client, export, graph, shape, order, self.by))

    async def from_saver(self, saver: converting.Saver, name: str) -> Result:
        assert self.deployment
        thread_id = check_thread_id(str(name))
        head = await converting.head_of(saver, name)
        if head is None:
            raise NotFound("The source has no such thread.")
        if await is_adopted(self.client, thread_id, head.checkpoint["id"]):
            return Result.PRESENT
        found = list(map(converting.with_answers_addressed, await converting.listed(saver, name)))
        order = self._order(self.deployment)
        async with self.deployment.for_reading(thread_id, order) as graph:
            shape = self.deployment.shape_of(graph)
            rows = converting.as_rows(found, self._written_by(graph, shape))
            began = datetime.fromisoformat(found[0].checkpoint["ts"])
            export = Export(thread_id, rows, created_at=began)
            check = partial(converting.check_same, found=found)
            return _result(await adopt(self.client, export, graph, shape, order, self.by, check))

    def _order(self, deployment: Deployment) -> Order:
        return Order(client=self.client, assistant_id=deployment.assistant_id, **self.settings)

    def _written_by(self, graph: Graph, shape: Shape) -> Shape:
        if self.version is None and shape.generation > 1:
            raise Invalid(
                "The graph has migrations, and the source does not say which it has had. "
                "Give --state-version: 1 for none, `current` for all."
            )
        if not isinstance(self.version, int):
            return shape
        if self.version > shape.version:
            raise Invalid(f"--state-version: the graph is only at version {shape.version}.")
        return shape_at(self.version, graph, shape)


def _result(is_waiting: bool) -> Result:
    return Result.WAITING if is_waiting else Result.IMPORTED
