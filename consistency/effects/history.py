"""Finds the calls that a thread made after a given step, for rewinds and for the admin."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from consistency.base.connections import postgres
from consistency.base.langgraph_internals.namespaces import node_names
from consistency.effects.foreign_steps import has_foreign_steps, has_foreign_steps_after, is_foreign
from consistency.effects.places import ORIGIN, parse_position
from consistency.effects.rewind import Rewind
from consistency.storage.checkpoints import queries
from consistency.storage.encoding.steps import Step

# The calls of this turn and of later runs. A position is JSON that begins with its turn's id.
SINCE = """
SELECT use.id, use.effect_id, position FROM consistency_effectuse AS use
JOIN consistency_run AS run ON run.id = use.run_id
WHERE use.thread_id = %(thread)s AND label <> '(model)'
    AND (split_part(position, '"', 2) = %(turn)s OR run.fence >= %(fence)s)
ORDER BY use.id
"""
HAS_CALLS = "SELECT FROM consistency_effectuse WHERE thread_id = %(thread)s LIMIT 1"
# A checkpoint and its ancestors, newest first, each with the nodes that ran from it. The newest
# gets no nodes, since a `goto`'s own target has writes there once it has asked or failed.
LINEAGE = """
WITH RECURSIVE walk AS (
    SELECT checkpoint_id, parent_id, source, 0 AS depth FROM consistency_checkpoint
    WHERE thread_id = %(thread)s AND ns = %(ns)s AND checkpoint_id = %(id)s
    UNION ALL
    SELECT parent.*, depth + 1 FROM walk, LATERAL (
        SELECT checkpoint_id, parent_id, source FROM consistency_checkpoint
        WHERE thread_id = %(thread)s AND ns = %(ns)s AND checkpoint_id = walk.parent_id OFFSET 0
    ) AS parent
)
SELECT checkpoint_id, source, ARRAY(
    SELECT DISTINCT node FROM consistency_pendingwrite
    WHERE thread_id = %(thread)s AND ns = %(ns)s AND checkpoint_id = walk.checkpoint_id
        AND depth > 0
) AS nodes
FROM walk ORDER BY depth
"""
# Adding "~<run>" to a rolled-back call's position frees its slot for the call that replaces it.
ROLLED_BACK = """
WITH undone AS (
    SELECT use.id, run.id AS run, run.fence FROM consistency_run AS run
    JOIN consistency_effectuse AS use ON use.run_id = run.id
    WHERE run.thread_id = %(thread)s AND stop = 'rollback' AND finished_at IS NOT NULL
), moved AS (
    UPDATE consistency_effectuse AS use SET position = position || '~' || undone.run
    FROM undone WHERE use.id = undone.id AND position !~ '~[0-9]+$'
)
SELECT id FROM undone WHERE fence > %(fence)s
"""
# The chosen calls, and equal calls in other turns, from which they would otherwise be replayed.
OF_EFFECTS = """
WITH made AS MATERIALIZED (
    SELECT use.id, effect_id, node, label, digest, split_part(position, '"', 2) AS turn
    FROM consistency_effectuse AS use JOIN consistency_run AS run ON run.id = use.run_id
    JOIN consistency_effect AS effect ON effect.id = effect_id
    WHERE use.thread_id = %(thread)s AND run.fence < %(before)s
)
SELECT id FROM made WHERE %(all)s OR effect_id = ANY(%(effects)s::bigint[])
UNION
SELECT other.id FROM made AS chosen JOIN made AS other USING (node, label, digest)
WHERE chosen.effect_id = ANY(%(effects)s::bigint[]) AND other.turn <> chosen.turn
"""


class MadeCall(NamedTuple):
    """A row of `EffectUse`."""

    id: int
    effect_id: int
    position: str


async def calls_after(path: Sequence[Step]) -> list[MadeCall]:
    """`path` has one checkpoint per graph, from the root down. Other branches count too."""
    return [use for use in await _of_turn_and_since(path[0]) if not _is_before(use.position, path)]


async def fork_rewind(path: Sequence[Step]) -> Rewind:
    """The calls that a fork from the last checkpoint in `path` undoes."""
    stored = Rewind.stored_in(path[0].record.progress, path[0].thread)
    undone = stored.undoing(use.id for use in await calls_after(path))
    return undone.blinded(await has_foreign_steps_after(path[0]))


async def calls_since_last_run(
    path: Sequence[Step], nodes: Collection[str], *, is_at_rest: bool
) -> Rewind:
    """The calls that a thread revisits when it is sent back to where these nodes last ran.

    A turn that is under way goes back no further than its own start, since an equal call in an
    earlier turn was a separate request. A finished thread goes back to the nodes' last turn.
    """
    *outer, head = path
    may_be_blind = await has_foreign_steps(head.thread)
    if not (may_be_blind or await postgres.fetch(HAS_CALLS, thread=head.thread)):
        return Rewind()
    place = {"thread": head.thread, "ns": head.ns, "id": head.record.checkpoint_id}
    turns: list[list[Any]] = [[]]
    for row in await postgres.fetch(LINEAGE, **place):
        turns[-1].append(row)
        if row.source == "input":
            turns.append([])
    if is_at_rest:
        ran_in = (turn for turn in turns if any({*nodes} & {*row.nodes} for row in turn))
        start = next(ran_in, turns[0])[-1]
    else:
        last_runs = [next((row for row in turns[0] if n in row.nodes), None) for n in nodes]
        start = next((row for row in turns[0][::-1] if row in last_runs), turns[0][-1])
    (step,) = await queries.lineage(head.thread, head.ns, start.checkpoint_id, or_hidden=True)
    is_pruned = start == turns[-1][-1] if turns[-1] and not outer else False
    uses = await (_of_turn_and_since(step) if is_pruned else calls_after([*outer, step]))
    is_blind = may_be_blind and await is_foreign(step)
    return Rewind(revisited=frozenset(use.id for use in uses), is_blind=is_blind)


async def rolled_back_calls(thread: int, since: int) -> list[int]:
    """The ids of the uses made by rolled-back runs whose fence is above `since`."""
    rows = await postgres.fetch(ROLLED_BACK, thread=thread, fence=since)
    return [row.id for row in rows]


async def uses_of(thread: int, effects: bool | list[int], before: int) -> list[int]:
    """The ids of the uses of `effects` (True means all) by runs whose fence is below `before`."""
    chosen = {"all": effects is True, "effects": effects if isinstance(effects, list) else []}
    rows = await postgres.fetch(OF_EFFECTS, thread=thread, before=before, **chosen)
    return [row.id for row in rows]


async def _of_turn_and_since(root: Step) -> list[MadeCall]:
    since = {"turn": _turn_of(root), "fence": root.fence}
    return await postgres.fetch_as(MadeCall, SINCE, thread=root.thread, **since)


def _turn_of(root: Step) -> str:
    return str(root.record.progress.get(ORIGIN, ("", 0))[0])


def _is_before(position: str, path: Sequence[Step]) -> bool:
    turn, levels = parse_position(position)
    if turn != _turn_of(path[0]):
        return False
    inner_nodes = node_names(path[-1].ns)
    for depth, ((node, number, *_), step) in enumerate(zip(levels, path, strict=False)):
        first_step = step.record.progress.get(ORIGIN, ("", 0))[1]
        next_step = step.record.metadata["step"] + 1 - first_step
        if number != next_step or node not in inner_nodes[depth : depth + 1]:
            return bool(number < next_step)
    return False
