"""A thread's earlier effects, shown before a retry, rollback, fork or continue."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from consistency.base.connections import postgres
from consistency.base.connections.loops import run_sync
from consistency.effects import history
from consistency.effects.places import parse_position
from consistency.effects.records import EffectKind, Status
from consistency.effects.rewind import Rewind
from consistency.models import EffectUse
from consistency.state.fork_point import path_to
from consistency.storage.checkpoints import queries
from portal.admin.showing import decoded

MOST_SHOWN = 200
# Each checkpoint of the root graph, with the number of inputs on the way to it.
TURNS = """
WITH RECURSIVE root AS MATERIALIZED (
    SELECT checkpoint_id, parent_id, (source = 'input')::int AS inputs FROM consistency_checkpoint
    WHERE thread_id = %(thread)s AND ns = ''
), turn AS (
    SELECT checkpoint_id, inputs FROM root WHERE parent_id = ''
    UNION ALL
    SELECT root.checkpoint_id, turn.inputs + root.inputs
    FROM turn JOIN root ON parent_id = turn.checkpoint_id
)
SELECT * FROM turn WHERE checkpoint_id = ANY(%(ids)s::text[])
"""
COLUMNS = [f"effect__{name}" for name in ("name", "status", "ttl", "arguments", "created_at")]
USES = EffectUse.objects.exclude(effect__kind=EffectKind.MODEL).select_related("effect")
USES = USES.only("position", "run", *COLUMNS).order_by("id")


class PastEffect(NamedTuple):
    effect: Any
    arguments: Any
    # Counted from 1. None if the steps that would tell have been pruned or rolled back.
    turn: int | None = None

    @property
    def may_repeat(self) -> bool:
        return bool(self.effect.status == Status.DONE and not self.is_keyed)

    @property
    def is_keyed(self) -> bool:
        return self.effect.ttl is None or bool(self.effect.ttl)


class PastEffects(NamedTuple):
    rows: list[PastEffect]
    total: int

    @property
    def statuses(self) -> set[str]:
        return {each.effect.status for each in self.rows}

    @property
    def has_repeatable(self) -> bool:
        return any(each.may_repeat for each in self.rows)


def after_checkpoint(thread: int, checkpoint_id: str) -> PastEffects:
    """The effects called after the checkpoint, which a fork from it may reach again."""
    path = run_sync(path_to(thread, checkpoint_id))
    return _with_turns(thread, run_sync(history.fork_rewind(path)).uses)


def gone_back_over(thread: int) -> PastEffects:
    """The earlier effects that the thread may reach again if it is continued."""
    return _with_turns(thread, run_sync(_uses_ahead(thread)))


def by_run(runs: Iterable[int]) -> dict[int, PastEffects]:
    found: dict[int, list[EffectUse]] = {}
    for use in USES.filter(run__in=list(runs)):
        found.setdefault(use.run_id, []).append(use)
    return {run: _past_effects(uses, {}) for run, uses in found.items()}


async def _uses_ahead(thread: int) -> set[int]:
    if not (heads := await queries.heads([thread])):
        return set()
    rewinds = [
        Rewind.stored_in(step.record.progress, thread)
        for step in (*heads, *await queries.inner_heads(heads))
    ]
    return {use.id for use in await history.calls_after(heads)}.union(*(r.uses for r in rewinds))


def _with_turns(thread: int, ids: Iterable[int]) -> PastEffects:
    uses = list(USES.filter(thread=thread, id__in=list(ids)))
    starts = list({parse_position(use.position)[0] for use in uses[:MOST_SHOWN]})
    rows = run_sync(postgres.fetch(TURNS, thread=thread, ids=starts)) if starts else []
    return _past_effects(uses, dict(rows))


def _past_effects(uses: list[EffectUse], turns: dict[str, int]) -> PastEffects:
    first_uses = {use.effect_id: use for use in reversed(uses)}
    shown = sorted(first_uses.values(), key=lambda use: use.id)[:MOST_SHOWN]
    rows = [
        PastEffect(
            use.effect, decoded(use.effect.arguments), turns.get(parse_position(use.position)[0])
        )
        for use in shown
    ]
    return PastEffects(rows, len(first_uses))
