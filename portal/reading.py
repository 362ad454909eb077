"""Opening a thread's state, for the API and the admin."""

import contextlib
import logging
from collections.abc import AsyncIterator

from consistency.base.connections.postgres import DatabaseDown
from consistency.base.errors import Refused
from consistency.base.values.codec import salvaging
from consistency.records.runs.outcome import origin_of
from consistency.records.runs.rows import RunRow
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.rows import ThreadRow
from consistency.state.thread_state import StoredState
from consistency.storage.encoding.steps import NO_LIMIT
from portal.deployment import find_deployment

logger = logging.getLogger(__name__)

Reading = contextlib.AbstractAsyncContextManager[StoredState]


def state_of(thread: ThreadRow) -> Reading:
    return _opened(thread.id, thread.thread_id, thread)


def state_after(run: RunRow, thread_id: str) -> Reading:
    """The state as this run left it, even if later runs have moved the thread on."""
    return _opened(run.thread, thread_id, run)


def spec_of(run: RunRow) -> RunSpec:
    """The run's spec, for reading only. An answer whose class has changed is loaded in part."""
    with salvaging():
        return RunSpec.load(run.work_order)


@contextlib.asynccontextmanager
async def _opened(key: int, thread_id: str, row: ThreadRow | RunRow) -> AsyncIterator[StoredState]:
    """Open the state with its graph, or as it is stored if the graph cannot be made.

    The graph may no longer be deployed, or its factory may refuse a client's settings.
    """
    as_of, graph_id = (isinstance(row, RunRow) and row.fence) or NO_LIMIT, row.graph_id
    async with contextlib.AsyncExitStack() as stack:
        state: StoredState
        try:
            deployment = find_deployment(graph_id)
            graph = await stack.enter_async_context(
                deployment.for_reading(thread_id, spec_of(row))
                if isinstance(row, RunRow)
                else deployment.for_thread(row)
            )
            state = deployment.state_of(graph, key, thread_id, as_of)
        except DatabaseDown:
            raise
        except Exception as error:
            if not isinstance(error, Refused):
                # The error's message is left out, because it may quote a secret.
                logger.warning("Making %s to read a thread raised %s.", graph_id, origin_of(error))
            state = StoredState(None, key, thread_id, as_of)
            state.fault = error
        yield state
