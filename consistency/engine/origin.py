"""Identifies a turn by what its client sent. Effects' idempotency keys are derived from this."""

import hashlib
import uuid

from consistency.base.connections import postgres
from consistency.base.values.codec import encode, salvaging
from consistency.effects.errors import EffectError
from consistency.effects.keys import digest_of
from consistency.queue.claims import Claim
from consistency.records.runs.spec import RunSpec

FIRST_OF_TURN = """
SELECT work_order, request_id FROM consistency_run
WHERE thread_id = %(thread)s AND begins_turn AND attempt > 0 AND fence <= %(fence)s
ORDER BY id DESC LIMIT 1
"""
RUNS_OF_TURN = """
SELECT work_order FROM consistency_run
WHERE thread_id = %(thread)s AND stop <> 'rollback' AND attempt > 0
    AND fence >= (SELECT turn_fence FROM consistency_thread WHERE id = %(thread)s)
ORDER BY fence DESC
"""


class RunOrigin:
    def __init__(self, claim: Claim) -> None:
        self.claim, self.thread_id = claim, claim.thread_id
        self._turn_digest = ""

    async def turn_digest(self) -> str:
        """A digest of the request that began the turn, computed only if an effect is called."""
        if not self._turn_digest:
            spec, request_id = await self._first_of_turn()
            request = {"input": spec.input, "fork": spec.fork, "id": request_id}
            try:
                self._turn_digest = digest_of(request, "")
            except EffectError:  # The request holds NaN.
                self._turn_digest = hashlib.sha256(encode(request)).hexdigest()
        return self._turn_digest

    async def repeats_effects(self) -> bool:
        """Whether a run has had `repeat_effects` in this turn, since the thread last went back."""
        thread = self.claim.thread
        runs = await postgres.until_it_answers(lambda: postgres.fetch(RUNS_OF_TURN, thread=thread))
        for run in runs:
            with salvaging():
                spec = RunSpec.load(run.work_order)
            if spec.repeat_effects is True or spec.edit or spec.goto:
                return spec.repeat_effects is True
        return False

    async def _first_of_turn(self) -> tuple[RunSpec, uuid.UUID | None]:
        claim = self.claim
        if (own := RunSpec.load(claim.work_order)).begins_turn:
            return own, claim.request_id
        place = {"thread": claim.thread, "fence": claim.fence_number}
        run = await postgres.until_it_answers(lambda: postgres.fetch_one(FIRST_OF_TURN, **place))
        with salvaging():
            return (RunSpec.load(run.work_order), run.request_id) if run else (own, None)
