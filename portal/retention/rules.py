"""What is due to expire. The dry run, the search and the check under the lock share these."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from consistency.operations.threads.erasing import HAS_VERDICTS
from consistency.records.threads import request_keys
from consistency.storage.checkpoints import deleting
from consistency.unfinished.listed import HAS_UNFINISHED
from portal.retention import removing

# Conditions on `thread`.
IS_QUIET = f"""thread.status IN ('idle', 'error') AND NOT thread.is_temporary
    AND NOT EXISTS (SELECT FROM consistency_run WHERE thread_id = thread.id AND finished_at IS NULL)
    AND NOT EXISTS (SELECT FROM consistency_effectuse WHERE thread_id = thread.id AND is_open)
    AND NOT EXISTS (SELECT FROM consistency_quarantine WHERE thread_id = thread.id)
    AND NOT {HAS_UNFINISHED}"""
# A failed or cancelled turn can be continued, and then needs its runs and effects.
IS_AT_REST = f"thread.is_at_rest AND {IS_QUIET}"
AWAITS_WEBHOOK = """run.has_webhook AND EXISTS (
    SELECT FROM portal_notice WHERE subject = 'run ' || run.run_id AND status = 'pending'
)"""
MAY_ERASE = f"""{IS_QUIET}
    AND NOT EXISTS (
        SELECT FROM portal_cron
        WHERE thread_id = thread.id AND (next_run_date IS NOT NULL OR NOT enabled)
    )
    -- A repeat of the effect would otherwise find no result to replay.
    AND NOT EXISTS (
        SELECT FROM consistency_effect
        WHERE thread_id = thread.id AND business_key IS NOT NULL AND expires_at > now()
    )
    AND NOT EXISTS (
        SELECT FROM consistency_run AS run WHERE run.thread_id = thread.id AND {AWAITS_WEBHOOK}
    )"""
MAY_PRUNE = f"coalesce(thread.pruned_at < thread.state_updated_at, true) AND {IS_AT_REST}"
# A `ttl` never erases a thread with verdicts: that takes the `steer` scope, and a `ttl` does not.
HAS_OUTLIVED_TTL = "thread.updated_at + thread.ttl < now()"


def _is_old(time: str, graph: str) -> str:
    """Null, and so false, for a graph that has no limit."""
    days = f"coalesce(%(by_graph)s::jsonb -> {graph}, %(others)s::jsonb) #>> '{{}}'"
    return f"{time} < now() - ({days})::float * interval '1 day'"


def _its_thread(row: str, condition: str) -> str:
    """A scalar subquery, which Postgres cannot turn into a scan of all threads."""
    return f"(SELECT {condition} FROM consistency_thread AS thread WHERE id = {row}.thread_id)"


IS_IDLE = _is_old("thread.updated_at", "thread.graph_id")
RUN_IS_DUE = f"""{_is_old("run.finished_at", "run.graph_id")}
    AND {_its_thread("run", f"last_run IS DISTINCT FROM run.id AND {IS_AT_REST}")}
    AND NOT EXISTS (SELECT FROM consistency_pendingaction WHERE asked_by_id = run.id)
    AND NOT EXISTS (SELECT FROM consistency_decision WHERE run_id = run.id)
    AND NOT EXISTS (SELECT FROM consistency_effect WHERE run_id = run.id)
    AND NOT EXISTS (SELECT FROM consistency_effectuse WHERE run_id = run.id)
    AND NOT ({AWAITS_WEBHOOK})"""
EFFECT_GRAPH = "(SELECT graph_id FROM consistency_graphshape WHERE id = effect.shape_id)"
# An effect that was not performed and still holds a key can be taken over by a run at any moment.
EFFECT_IS_DUE = f"""
    (effect.status = 'done' OR (effect.status = 'not_performed' AND business_key IS NULL))
    AND {_is_old("greatest(effect.finished_at, effect.expires_at)", EFFECT_GRAPH)}
    AND NOT EXISTS (
        SELECT FROM consistency_effectuse AS use
        WHERE use.effect_id = effect.id AND NOT {_its_thread("use", IS_AT_REST)}
    )"""
COPY_IS_OLD = _is_old("statemigration.created_at", "thread.graph_id")
COPY_IS_DUE = f"""{_its_thread("statemigration", f"{COPY_IS_OLD} AND {IS_QUIET}")}
    AND NOT EXISTS (
        SELECT FROM consistency_backfill
        WHERE id = statemigration.backfill_id AND finished_at IS NULL
    )"""


@dataclass(frozen=True)
class Rule:
    # What the report calls these rows, and the option that limits them. None means a thread's
    # `ttl`.
    name: str
    option: str | None
    # The table without its prefix, which is also what `is_due` calls a row.
    row: str
    is_due: str
    remove: Callable[[list[int]], Awaitable[None]]
    # The rule changes checkpoints or blobs, which takes the thread's lock and fence.
    needs_fence: bool = False
    # The column to page by: indexed, never updated once set, and no later than the limit's start.
    clock: str = "created_at"


# The order matters: a run cannot be deleted while it has effects.
RULES = [
    Rule(
        "threads",
        "thread_days",
        "thread",
        f"""{IS_IDLE} AND {MAY_ERASE} AND (
            thread.ttl IS NULL OR (thread.ttl_strategy = 'delete' AND {HAS_OUTLIVED_TTL})
        )""",
        removing.erase_threads,
    ),
    Rule(
        "threads by their ttl",
        None,
        "thread",
        f"ttl_strategy = 'delete' AND {HAS_OUTLIVED_TTL} AND {MAY_ERASE} AND NOT {HAS_VERDICTS}",
        removing.erase_threads,
    ),
    Rule(
        "pre-migration copies",
        "migration_days",
        "statemigration",
        COPY_IS_DUE,
        deleting.delete_originals,
        needs_fence=True,
    ),
    Rule(
        "histories",
        "history_days",
        "thread",
        f"thread.ttl IS NULL AND {IS_IDLE} AND {MAY_PRUNE}",
        removing.prune_threads,
        needs_fence=True,
    ),
    Rule(
        "histories by their ttl",
        None,
        "thread",
        f"ttl_strategy = 'keep_latest' AND {HAS_OUTLIVED_TTL} AND {MAY_PRUNE}",
        removing.prune_threads,
        needs_fence=True,
    ),
    Rule("effect records", "effect_days", "effect", EFFECT_IS_DUE, removing.delete_effects),
    Rule("runs", "run_days", "run", RUN_IS_DUE, removing.delete_runs, clock="finished_at"),
    Rule(
        "request keys",
        "request_key_days",
        "requestkey",
        f"""{_is_old("requestkey.created_at", "''")}
        AND coalesce({_its_thread("requestkey", IS_QUIET)}, true)""",
        request_keys.delete_keys,
    ),
]
