"""Walks each rule's index a page at a time, and removes what is due in short transactions."""

import json
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from consistency.base.connections import postgres
from consistency.base.errors import Conflict, NotFound
from consistency.operations.threads.holding import holding
from consistency.records.audit import log
from portal.graphs.options import Options
from portal.retention.removing import ACTOR, erase_threads
from portal.retention.rules import RULES, Rule

PAGE_SIZE = 1000
# Rows for each transaction. During the transaction, their threads accept no run.
BATCH = 200

# The last row is returned even if it is not due, since the next page starts there.
PAGE = """
WITH page AS MATERIALIZED (
    SELECT {clock} AS clock, id, {thread} AS thread, ({is_due}) IS TRUE AS is_due FROM (
        SELECT * FROM consistency_{row}
        WHERE {clock} >= %(clock)s AND ({clock} > %(clock)s OR id > %(id)s::bigint) AND {among}
        ORDER BY {clock}, id LIMIT %(size)s
    ) AS {row}
)
SELECT * FROM page WHERE is_due OR id = (SELECT id FROM page ORDER BY clock DESC, id DESC LIMIT 1)
ORDER BY clock, id
"""
OLD_ENOUGH = "{clock} < now() - %(shortest)s::float * interval '1 day'"
LOCK_THREADS = """
SELECT id FROM consistency_thread WHERE id = ANY(%(threads)s::bigint[]) FOR UPDATE SKIP LOCKED
"""
STILL_DUE = """
SELECT id FROM consistency_{row} AS {row} WHERE id = ANY(%(ids)s::bigint[]) AND ({is_due}) IS TRUE
FOR UPDATE SKIP LOCKED
"""
PAGE_OF = {
    rule: PAGE.format(
        **vars(rule),
        thread="id" if rule.row == "thread" else "thread_id",
        among=OLD_ENOUGH.format(clock=rule.clock) if rule.option else "ttl IS NOT NULL",
    )
    for rule in RULES
}
STILL_DUE_OF = {rule: STILL_DUE.format(**vars(rule)) for rule in RULES}


@dataclass
class Report:
    # By the name of each rule that is in force.
    counts: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)


async def expire(options: Options, *, dry_run: bool = False) -> Report:
    """Safe to interrupt, and to run in many processes at once. Rows in use are skipped."""
    report = Report()
    for rule in RULES:
        limits = _limits(options, rule.option) if rule.option else {}
        if limits is None:
            continue
        report.counts[rule.name] = 0
        async for rows in _due_batches(rule, limits):
            try:
                count = len(rows) if dry_run else await _remove(rule, limits, rows)
            except (Conflict, NotFound):
                continue  # A run or a deletion came first.
            except postgres.DatabaseDown:
                raise
            except Exception as error:  # One damaged thread must not block the later ones.
                report.failures.append(f"{rule.name}, {rule.row} {rows[0].id}: {error}")
            else:
                report.counts[rule.name] += count
    return report


def _limits(options: Options, option: str) -> dict[str, Any] | None:
    """The parameters of a rule's statements, or None if no graph has this limit."""
    others = getattr(options.retention, option)
    by_graph = {
        name: getattr(graph.retention, option)
        for name, graph in options.graphs.items()
        if option in graph.retention.model_fields_set
    }
    if days := [each for each in (others, *by_graph.values()) if each]:
        return {
            "shortest": min(days),
            "others": json.dumps(others),
            "by_graph": json.dumps(by_graph),
        }
    return None


async def _due_batches(rule: Rule, limits: dict[str, Any]) -> AsyncIterator[list[Any]]:
    size = 1 if rule.row == "thread" or rule.needs_fence else BATCH
    after = {"clock": datetime.min.replace(tzinfo=UTC), "id": 0}
    while rows := await postgres.fetch(PAGE_OF[rule], size=PAGE_SIZE, **limits, **after):
        after = {"clock": rows[-1].clock, "id": rows[-1].id}
        due = [row for row in rows if row.is_due]
        for start in range(0, len(due), size):
            yield due[start : start + size]


async def _remove(rule: Rule, limits: dict[str, Any], rows: list[Any]) -> int:
    scope: AbstractAsyncContextManager[Any]
    scope = holding(rows[0].thread) if rule.needs_fence else postgres.transaction()
    async with scope:
        locked = await postgres.fetch(LOCK_THREADS, threads=[row.thread for row in rows])
        held = {None, *(thread.id for thread in locked)}
        # A statement of its own, so that it sees all that was committed before the locks.
        ids = [row.id for row in rows if row.thread in held]
        due = await postgres.fetch(STILL_DUE_OF[rule], ids=ids, **limits)
        if due:
            await rule.remove([row.id for row in due])
        if due and rule.remove is not erase_threads:  # Erasing a thread writes its own entry.
            thread = rows[0].thread if rule.needs_fence else None
            await log.record(ACTOR, "data.expired", rule.name, thread=thread, count=len(due))
        return len(due)
