"""Finding a thread's runs one after another, as they start.

Fences rise from one attempt to the next, so the positions of run events also order the events of a
whole thread. Nothing extra is stored, so following a thread costs its runs nothing.
"""

from collections.abc import AsyncIterator
from functools import partial

from consistency.base.connections import postgres
from consistency.queue.follow import KEEP_ALIVE_EVERY, Position
from consistency.queue.watch import IS_OVER, watching_thread
from consistency.records.runs import rows
from consistency.records.runs.rows import RunRow

# In place of an event's number: the attempt with this fence was its run's last, and has ended.
DONE = 999_999_999_999

FENCES = """
SELECT coalesce(max(fence), 0) AS latest,
    coalesce(max(fence) FILTER (WHERE finished_at IS NOT NULL), 0) AS finished
FROM consistency_run WHERE thread_id = %(thread)s
"""
NEXT_RUN = f"""
SELECT {rows.COLUMNS}, run.work_order, coalesce({IS_OVER}, false) AS is_over
FROM consistency_run AS run WHERE thread_id = %(thread)s AND fence >= %(fence)s AND NOT is_deleted
ORDER BY fence LIMIT 1
"""


async def starting_point(thread: int, asked: Position | None) -> Position:
    """Return `asked` if the thread has reached it, or else the end of the last finished run."""
    fences = await postgres.fetch_one(FENCES, thread=thread)
    if asked is not None and asked[0] <= fences.latest:
        return asked
    return fences.finished, DONE


class ThreadRuns:
    """Yields each started run with whether its events are complete, and None as a keep-alive.

    It stops if the thread is deleted. The reader sets `after` once it is done with a run.
    """

    def __init__(self, thread: int, after: Position) -> None:
        self.thread, self.after = thread, after

    async def __aiter__(self) -> AsyncIterator[tuple[RunRow, bool] | None]:
        with watching_thread(self.thread) as watch:
            while not watch.has_ended:
                fence = self.after[0] + (self.after[1] == DONE)
                read = partial(postgres.fetch_one, NEXT_RUN, thread=self.thread, fence=fence)
                if row := await postgres.until_it_answers(read):
                    yield RunRow(*row[:-1]), row.is_over
                    continue
                while not await watch.wait(KEEP_ALIVE_EVERY):
                    yield None
