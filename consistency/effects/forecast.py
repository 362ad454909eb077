"""Which recorded effects a retry, rollback or fork would replay, and which would happen again."""

import json
from enum import StrEnum
from typing import Any, NamedTuple

from consistency.checkpoints import steps
from consistency.checkpoints.steps import Step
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
SELECT start.thread, use.*
FROM unnest(%(threads)s::bigint[], %(turns)s::text[], %(fences)s::bigint[])
    AS start(thread, turn, fence), LATERAL ({OF_THREAD}) AS use ORDER BY use.id
"""
LAST_STEP_BEFORE = """
SELECT checkpoint_id FROM consistency_checkpoint
WHERE thread_id = %(thread)s AND ns = '' AND NOT is_hidden AND run_id <> %(without)s
ORDER BY fence DESC, checkpoint_id DESC LIMIT 1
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


async def forecast(
    thread: int, *, rolling_back: str = "", forking_from: str = ""
) -> list[Forecast]:
    """For rolling back the run with that id, forking from that checkpoint, or else for a retry.

    Effects before the step from which the thread would go on are left out: no node comes to them.
    """
    last = await postgres.fetch_one(LAST_STEP_BEFORE, thread=thread, without=rolling_back)
    if last is None and await steps.newest(thread, "", 1):  # That may have restored an archive.
        last = await postgres.fetch_one(LAST_STEP_BEFORE, thread=thread, without=rolling_back)
    start_id = forking_from or (last.checkpoint_id if last else "")
    start = next(iter(await steps.lineage(thread, "", start_id)), None)
    if forking_from and start is None:
        raise NotFound(f"Checkpoint {forking_from} not found.")
    # A fork begins a turn, except that LangGraph simply goes on from an edit that is the head.
    is_same_turn = not forking_from or (
        start is not None
        and start_id == last.checkpoint_id
        and start.record.metadata.get("source") in ("update", "fork")
    )
    return (await _forecasts({thread: start}, is_same_turn=is_same_turn))[thread]


async def retry_forecasts(threads: list[int]) -> dict[int, list[Forecast]]:
    """By thread, in two statements however many there are."""
    heads = {head.thread: head for head in await steps.heads(threads)}
    return await _forecasts({thread: heads.get(thread) for thread in threads}, is_same_turn=True)


async def _forecasts(
    starts: dict[int, Step | None], *, is_same_turn: bool
) -> dict[int, list[Forecast]]:
    places = {thread: _place_after(start) for thread, start in starts.items()}
    uses = await postgres.fetch(
        CONCERNED,
        threads=list(starts),
        turns=[turn for turn, _ in places.values()],
        fences=[start.fence if start else 0 for start in starts.values()],
    )
    by_thread: dict[int, dict[int, Forecast]] = {thread: {} for thread in starts}
    for use in uses:
        (turn, next_step), fates = places[use.thread], by_thread[use.thread]
        (its_turn, (_, step, *_), *_), end = json.JSONDecoder().raw_decode(use.position)
        if its_turn == turn and step < next_step:
            continue
        fate = _fate(use, is_same_step=is_same_turn and its_turn == turn)
        # An effect inside one that is replayed is not called at all.
        outer = fates.get(int(use.position[end:].rpartition("/")[2] or 0))
        if outer and outer.fate in (Fate.REPLAYED, Fate.REPLAYED_BY_KEY):
            fate = outer.fate
        fates[use.effect_id] = Forecast(use.effect_id, use.name, use.node, fate)
    return {thread: list(fates.values()) for thread, fates in by_thread.items()}


def _place_after(start: Step | None) -> tuple[str, int]:
    """The turn, and the step within it, of the tasks that run from a checkpoint."""
    if start is None:
        return "", 0
    turn, first_step = start.record.progress.get(ORIGIN, ("", 0))
    return turn, start.record.metadata["step"] + 1 - first_step


def _fate(use: Any, *, is_same_step: bool) -> Fate:
    """One that is in flight is judged as done, since a stopped run lets it finish."""
    if use.status == Status.UNKNOWN:
        return Fate.UNSETTLED
    if use.status == Status.NOT_PERFORMED:
        return Fate.REPLAYED if is_same_step and use.has_result and use.is_followed else Fate.TRIED
    if is_same_step:
        return Fate.REPLAYED
    return Fate.REPLAYED_BY_KEY if use.holds_key else Fate.AGAIN
