"""The fence: a number, unique across all threads, that every write must still match."""

from dataclasses import dataclass

from consistency.connections import postgres

IS_CURRENT = "SELECT 1 FROM consistency_thread WHERE id = %(thread)s AND fence = %(fence)s"


@dataclass(frozen=True)
class Hold:
    """A thread, and the right to write to it. Without a fence it can only be read."""

    thread: int
    fence: int | None = None
    run_id: str = ""

    async def is_current(self) -> bool:
        return bool(
            await postgres.until_it_answers(
                lambda: postgres.fetch(IS_CURRENT, thread=self.thread, fence=self.fence)
            )
        )
