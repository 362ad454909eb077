"""Which recorded effects a retry, rollback or fork would replay, and which would happen again."""

import json
from enum import StrEnum
from typing import Any, NamedTuple

from consistency.checkpoints import steps
from consistency.checkpoints.records import Record
from consistency.connections import postgres
from consistency.effects.places import ORIGIN
from consistency.effects.records import Status
from consistency.effects.store import USES
from consistency.refusals import NotFound

# The turn's own calls, and those of the runs since. A position is JSON that begins with its turn.
OF_THREAD = USES.replace("%(thread)s", "start.thread").format(
    more="""use.id, position, effect.name, effect.node, effect.result IS NOT NULL AS has_result,
        business_key IS NOT NULL AND coalesce(expires_at > now(), true) AS holds_key""",
    chosen="""kind <> 'model' AND (split_part(position, '"', 2) = start.turn
        OR (run.fence >= start.fence AND (run.stop <> 'rollback' OR run.finished_at IS NULL)))""",
)
CONCERNED = f"""
SELECT start.number, use.*
FROM unnest(%(threads)s::bigint[], %(turns)s::text[], %(fences)s::bigint[])
    WITH ORDINALITY AS start(thread, turn, fence, number), LATERAL ({OF_THREAD}) AS use
ORDER BY use.id
"""
LAST_STEPS_WITHOUT = f"""
SELECT undone.run, checkpoint_id, fence, data, {steps.REFS.format("step")} AS refs
FROM unnest(%(threads)s::bigint[], %(runs)s::text[]) AS undone(thread, run), LATERAL (
    SELECT * FROM consistency_checkpoint
    WHERE thread_id = undone.thread AND ns = '' AND NOT is_hidden AND run_id <> undone.run
    ORDER BY fence DESC, checkpoint_id DESC LIMIT 1
) AS step
"""


class Fate(StrEnum):
    """What becomes of an effect when the graph comes to it again with the same values."""

    AGAIN = "again"
    # In the same turn: the step is known by its place.
    REPLAYED = "replayed"
    # In any turn, until its `ttl` is over.
    REPLAYED_BY_KEY = "replayed_by_key"
    # It did nothing, so it is tried anew.
    TRIED = "tried"
    # It has no outcome, and the thread waits for one.
    UNSETTLED = "unsettled"


class Forecast(NamedTuple):
    effect: int
    name: str
    node: str
    fate: Fate


class Start(NamedTuple):
    """The checkpoint from which a thread would go on, if it has one."""

    thread: int
    fence: int = 0
    record: Record | None = None


async def forecast(thread: int, *, forking_from: str = "") -> list[Forecast]:
    """For forking from that checkpoint, or else for a retry.

    Effects before the step from which the thread would go on are left out: no node comes to them.
    """
    start = head = next(iter(await steps.newest(thread, "", 1)), None)
    is_same_turn = True
    if forking_from:
        start = next(iter(await steps.lineage(thread, "", forking_from)), None)
        if start is None:
            raise NotFound(f"Checkpoint {forking_from} not found.")
        # A fork begins a turn, except that LangGraph simply goes on from an edit that is the head.
        is_head = head is not None and head.record.checkpoint_id == forking_from
        is_same_turn = is_head and start.record.metadata.get("source") in ("update", "fork")
    begun = Start(thread, start.fence, start.record) if start else Start(thread)
    return (await _forecasts([begun], is_same_turn=is_same_turn))[0]


async def retry_forecasts(threads: list[int]) -> dict[int, list[Forecast]]:
    """By thread, in two statements however many there are."""
    starts = {thread: Start(thread) for thread in threads}
    for head in await steps.heads(threads):
        starts[head.thread] = Start(head.thread, head.fence, head.record)
    return dict(zip(starts, await _forecasts([*starts.values()], is_same_turn=True), strict=True))


async def rollback_forecasts(threads_by_run: dict[str, int]) -> dict[str, list[Forecast]]:
    """By run id, in three statements however many there are."""
    runs, threads = list(threads_by_run), list(threads_by_run.values())
    await steps.heads(threads)  # That restores any archive.
    starts = {run: Start(thread) for run, thread in threads_by_run.items()}
    for row in await postgres.fetch(LAST_STEPS_WITHOUT, threads=threads, runs=runs):
        record = Record.unpack(row.checkpoint_id, row.data, row.refs)
        starts[row.run] = Start(threads_by_run[row.run], row.fence, record)
    return dict(zip(starts, await _forecasts([*starts.values()], is_same_turn=True), strict=True))


async def _forecasts(starts: list[Start], *, is_same_turn: bool) -> list[list[Forecast]]:
    places = [_place_after(start.record) for start in starts]
    uses = await postgres.fetch(
        CONCERNED,
        threads=[start.thread for start in starts],
        turns=[turn for turn, _ in places],
        fences=[start.fence for start in starts],
    )
    by_start: list[dict[int, Forecast]] = [{} for _ in starts]
    for use in uses:
        (turn, next_step), fates = places[use.number - 1], by_start[use.number - 1]
        (its_turn, (_, step, *_), *_), end = json.JSONDecoder().raw_decode(use.position)
        if its_turn == turn and step < next_step:
            continue
        fate = _fate(use, is_same_step=is_same_turn and its_turn == turn)
        # An effect inside one that is replayed is not called at all.
        outer = fates.get(int(use.position[end:].rpartition("/")[2] or 0))
        if outer and outer.fate in (Fate.REPLAYED, Fate.REPLAYED_BY_KEY):
            fate = outer.fate
        fates[use.effect_id] = Forecast(use.effect_id, use.name, use.node, fate)
    return [list(fates.values()) for fates in by_start]


def _place_after(start: Record | None) -> tuple[str, int]:
    """The turn, and the step within it, of the tasks that run from a checkpoint."""
    if start is None:
        return "", 0
    turn, first_step = start.progress.get(ORIGIN, ("", 0))
    return turn, start.metadata["step"] + 1 - first_step


def _fate(use: Any, *, is_same_step: bool) -> Fate:
    """One that is in flight is judged as done, since a stopped run lets it finish."""
    if use.status == Status.UNKNOWN:
        return Fate.UNSETTLED
    if use.status == Status.NOT_PERFORMED:
        return Fate.REPLAYED if is_same_step and use.has_result and use.is_followed else Fate.TRIED
    if is_same_step:
        return Fate.REPLAYED
    return Fate.REPLAYED_BY_KEY if use.holds_key else Fate.AGAIN
