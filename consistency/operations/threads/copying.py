"""Copying a thread with its history, so that no answer or effect is used twice."""

import uuid

from consistency.approvals import guards
from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.errors import Conflict
from consistency.effects.places import ORIGIN
from consistency.effects.unsettled import refuse_if_unsettled
from consistency.operations.runs.accept import settings_of
from consistency.operations.threads.holding import fenced, holding
from consistency.queue import status
from consistency.records.audit import log
from consistency.records.runs.adding import add_run
from consistency.records.runs.models import Priority
from consistency.records.runs.rows import NewRun
from consistency.records.threads import updates as thread_updates
from consistency.records.threads.models import ThreadStatus
from consistency.records.threads.request_keys import RequestKey
from consistency.records.threads.rows import ThreadRow, create_thread, thread_by_key
from consistency.storage.checkpoints import deleting, queries

# An effect's position begins with its turn. If that checkpoint was pruned, every answer counts.
TURN_HAS_ACTED = """
SELECT FROM consistency_effectuse AS use JOIN consistency_effect AS effect ON effect.id = effect_id
WHERE use.thread_id = %(thread)s AND split_part(position, '"', 2) = %(turn)s AND kind <> 'model'
UNION ALL
SELECT FROM consistency_run AS run JOIN consistency_decision ON consistency_decision.run_id = run.id
WHERE thread_id = %(thread)s AND fence >= coalesce((
    SELECT fence FROM consistency_checkpoint
    WHERE thread_id = %(thread)s AND ns = '' AND checkpoint_id = %(turn)s
), 0) LIMIT 1
"""


async def copy_thread(
    source: int, by: str, *, has_policy: bool, key: RequestKey | None = None
) -> ThreadRow:
    """Runs, questions and effects are not copied. A paused thread's copy asks anew."""
    if key and (earlier := await key.find()):
        return await thread_by_key(earlier.thread_id)
    async with holding(source) as (thread, _):
        if key and (earlier := await key.earlier_use()):
            return await thread_by_key(earlier.thread_id)
        await refuse_if_unsettled(source)
        spec = await settings_of(thread)
        spec.webhook = ""
        carry_on = NewRun(thread.graph_id, spec, has_policy=has_policy)
        if not thread.is_at_rest:
            await guards.refuse_fork(carry_on)
            await refuse_if_turn_has_acted(source)
        metadata = payloads.load(thread.metadata)
        copy = await create_thread(thread.client_id, str(uuid.uuid4()), metadata)
        async with fenced(copy.id) as fence:
            await deleting.copy(source, fence)
        await thread_updates.copy_settings(source, copy.id)
        if thread.status == ThreadStatus.INTERRUPTED:
            await add_run(copy, carry_on, Priority.AHEAD)
            await status.advance(copy.id)
        await log.record(by, "thread.copied", f"thread {source}", thread=source, to=copy.thread_id)
        if key:
            await key.record(copy.id)
        return await thread_by_key(copy.id)


async def refuse_if_turn_has_acted(thread: int) -> None:
    for head in await queries.newest(thread, "", 1):
        turn, _ = head.record.progress.get(ORIGIN, ("", 0))
        if await postgres.fetch(TURN_HAS_ACTED, thread=thread, turn=turn):
            raise Conflict(
                "The thread is in the middle of a turn that has had an answer or an effect, which "
                "a copy could repeat. Copy it when the turn has ended."
            )
