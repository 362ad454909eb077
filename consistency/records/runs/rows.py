"""Finding runs."""

import uuid
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from consistency.base.connections import postgres
from consistency.base.errors import NotFound
from consistency.records.runs.spec import RunSpec


class RunRow(NamedTuple):
    """See the model `Run`."""

    id: int
    run_id: uuid.UUID
    thread: int
    graph_id: str
    status: str
    metadata: bytes
    multitask_strategy: str
    attempt: int
    fence: int | None
    worker_id: uuid.UUID | None
    stop: str
    outcome: bytes | None
    assistant_id: str | None
    is_edit: bool
    is_deleted: bool
    created_at: datetime
    updated_at: datetime
    finished_at: datetime | None
    # The stored `RunSpec`. It may be large, so it is loaded only when one run is looked up.
    work_order: bytes = b""


@dataclass(frozen=True)
class RunningRun:
    """A run that a worker holds, with what it takes to fence that worker out."""

    id: int
    run_id: uuid.UUID
    thread: int
    fence: int
    worker_id: uuid.UUID
    stop: str


RUNNING_COLUMNS = "run.id, run.run_id, run.thread_id AS thread, run.fence, run.worker_id, run.stop"
COLUMNS = ", ".join(
    "run.thread_id AS thread" if name == "thread" else f"run.{name}" for name in RunRow._fields[:-1]
)
BY_KEY = f"SELECT {COLUMNS}, run.work_order FROM consistency_run AS run WHERE id = %(run)s"
# To clients, a run that was rolled back has been deleted.
OF_THREAD = """
FROM consistency_run AS run
WHERE thread_id = %(thread)s AND NOT is_edit AND NOT is_deleted
    AND (stop <> 'rollback' OR finished_at IS NULL)
"""
BY_ID = f"SELECT {COLUMNS}, run.work_order {OF_THREAD} AND run_id = %(run_id)s"
PAGE = f"""SELECT {COLUMNS} {OF_THREAD} AND status = coalesce(%(status)s, status)
ORDER BY id DESC LIMIT %(limit)s OFFSET %(offset)s"""


@dataclass(frozen=True)
class Start:
    """The checkpoint that a run is to start from, in the graph or in a subgraph."""

    checkpoint_id: str
    # The caller may have the graph act again on answers that the old state holds.
    may_reuse_answers: bool = False
    # Begin a new turn even from the latest checkpoint.
    always_forks: bool = False


@dataclass(frozen=True)
class NewRun:
    graph_id: str
    spec: RunSpec
    metadata: dict[str, Any] = field(default_factory=dict)
    strategy: str = "enqueue"
    delay: float = 0
    # The run leaves out one of the graph's own static gates.
    lifts_gate: bool = False
    # The graph's code is known to use a policy.
    has_policy: bool = False
    start: Start | None = None
    # The settings that came from the run's assistant.
    preset: RunSpec = field(default_factory=RunSpec)
    # See `Run.request_id`.
    request_id: uuid.UUID | None = None
    api_key: int | None = None

    @property
    def goes_round_edges(self) -> bool:
        return self.spec.steers or self.spec.edit is not None or self.lifts_gate


async def run_by_key(run: int) -> RunRow:
    if found := await run_if_exists(run):
        return found
    raise NotFound("The run's thread has been deleted.")


async def run_if_exists(run: int) -> RunRow | None:
    found = await postgres.fetch_as(RunRow, BY_KEY, run=run)
    return found[0] if found else None


async def find_run(thread: int, run_id: uuid.UUID) -> RunRow:
    for run in await postgres.fetch_as(RunRow, BY_ID, thread=thread, run_id=run_id):
        return run
    raise NotFound(f"Run {run_id} not found.")


async def list_runs(thread: int, status: str | None, limit: int, offset: int) -> list[RunRow]:
    return await postgres.fetch_as(
        RunRow, PAGE, thread=thread, status=status, limit=limit, offset=offset
    )
