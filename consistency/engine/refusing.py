"""What becomes of a run whose thread does not fit this worker's code."""

import uuid

from consistency.base.connections import postgres
from consistency.queue.claims import Claim
from consistency.records.graph_schemas import GraphSchema, load_schema
from consistency.records.runs.models import RunStatus
from consistency.records.runs.outcome import Outcome, failure_of
from consistency.records.runs.spec import RunSpec
from consistency.schemas.errors import StateMismatch
from consistency.versions import migrate_thread

HAS_WRITTEN = """
SELECT FROM consistency_checkpoint WHERE thread_id = %(thread)s AND run_id = %(run_id)s UNION ALL
SELECT FROM consistency_pendingwrite WHERE thread_id = %(thread)s AND run_id = %(run_id)s LIMIT 1
"""
REFUSED_BY = """
SELECT worker_id FROM consistency_attempt
WHERE run_id = %(run)s AND cause = 'handover' AND outcome IS NOT NULL
"""


async def better_workers(claim: Claim, spec: RunSpec, own: GraphSchema) -> list[uuid.UUID]:
    stored = [await load_schema(each) for each in (claim.shape_id, spec.shape) if each]
    others = [each for each in stored if each.id != own.id]
    if not others:
        return []
    wanted = max(others, key=lambda each: each.generation)
    if any(each.generation > wanted.generation for each in stored):
        return []  # Older code fits only the thread or only the spec. The other is too new for it.
    tried = [row.worker_id for row in await postgres.fetch(REFUSED_BY, run=claim.id)]
    able = await migrate_thread.workers_for(wanted, own, claim.worker_id)
    return [each for each in able if each not in tried]


async def refusal(claim: Claim, own: GraphSchema, error: StateMismatch) -> Outcome:
    await migrate_thread.quarantine(claim.thread, own, error)
    has_written = await postgres.fetch(HAS_WRITTEN, thread=claim.thread, run_id=str(claim.run_id))
    return Outcome(
        status=RunStatus.ERROR,
        failure=failure_of(error),
        has_not_begun=not has_written,
        is_at_rest=claim.is_at_rest,
    )
