"""The approvals that an effect declared with `approval=` may use."""

import json
from typing import Any

from consistency.approvals.kinds import kind_of
from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.effects.permission import Grant
from consistency.records.question import Question

# Only an operator's decision has the verdict 'approved'. An approval lasts until its turn ends, and
# is void if the run that delivers it was rolled back or never began.
IN_FORCE = """consistency_pendingaction AS action
JOIN consistency_decision AS decision ON decision.action_id = action.id
JOIN consistency_run AS run ON run.id = decision.run_id
WHERE action.thread_id = %(thread)s AND decision.verdict = 'approved'
    AND run.attempt > 0 AND run.stop <> 'rollback'
    AND run.fence >= (SELECT turn_fence FROM consistency_thread WHERE id = %(thread)s)"""
GRANTS = f"""
SELECT action.id, action.question, decision.detail, (
    SELECT coalesce(json_agg(json_build_array(proposal, effect)), '[]')::text
    FROM consistency_approvaluse WHERE action_id = action.id
) AS uses
FROM {IN_FORCE} ORDER BY action.id DESC
"""
HAS_SPENT = f"""
SELECT FROM {IN_FORCE}
    AND EXISTS (SELECT FROM consistency_approvaluse WHERE action_id = action.id AND slot = %(slot)s)
"""
SPEND = """
INSERT INTO consistency_approvaluse (action_id, proposal, effect, slot)
VALUES (%(action)s, %(proposal)s, %(effect)s, %(slot)s) ON CONFLICT DO NOTHING
"""


class PostgresGrants:
    """See `GrantStore`."""

    def __init__(self, thread: int) -> None:
        self.thread = thread

    async def has_spent(self, slot: str) -> bool:
        return bool(await self._fetch(HAS_SPENT, slot=slot))

    async def grants(self, name: str) -> list[Grant]:
        return [
            Grant(row.id, number, args, [by for n, by in json.loads(row.uses) if n == number])
            for row in await self._fetch(GRANTS)
            for number, args in kind_of(Question.load(row.question)).granted(
                name, payloads.load(row.detail)["answer"]
            )
        ]

    async def spend(self, grant: Grant, effect: str, slot: str) -> bool:
        await self._fetch(
            SPEND, action=grant.action, proposal=grant.proposal, effect=effect, slot=slot
        )
        return await self.has_spent(slot)

    async def _fetch(self, statement: str, **params: Any) -> list[Any]:
        return await postgres.until_it_answers(
            lambda: postgres.fetch(statement, thread=self.thread, **params)
        )
