"""Expiring and escalating actions, and applying changed rules to them. Any worker does this."""

import logging

from consistency.approvals.models import Verdict
from consistency.approvals.replies import Reply
from consistency.approvals.signals import ActionEvent, announce
from consistency.base.connections import postgres
from consistency.base.eras import MAY_ACT
from consistency.base.errors import Refused
from consistency.base.values.errors import UnreadableValue
from consistency.effects.declaration import Declaration
from consistency.operations.decide import deliver, deliver_approval, locked_action
from consistency.records.runs.outcome import origin_of
from consistency.unfinished.due import effects_for

logger = logging.getLogger(__name__)

EXPIRY, RULES = "expiry", "rules"
EXPIRY_COMMENT = "No one decided in time."
# Putting them off claims them, and brings back any that this worker then fails to deal with.
TAKE_DUE = f"""
UPDATE consistency_pendingaction SET review_at = now() + interval '10 s' WHERE id = ANY(ARRAY(
    SELECT id FROM consistency_pendingaction WHERE status = 'pending' AND review_at <= now()
        AND {MAY_ACT}
    ORDER BY review_at LIMIT 50 FOR NO KEY UPDATE SKIP LOCKED
)) RETURNING id
"""


async def review_due_actions() -> None:
    while due := await postgres.fetch(TAKE_DUE):
        for row in due:
            try:
                if not await _review(row.id):
                    await _review(row.id, await effects_for(row.id))
            except Refused:
                pass  # It has just been decided, or its thread is being edited.
            except UnreadableValue as error:
                logger.info("Action %s cannot be reviewed: %s", row.id, error)
            except postgres.DatabaseDown:
                raise
            except Exception as error:
                # It would otherwise hold up the same neighbours each time that it comes back.
                logger.error("Reviewing action %s raised %s.", row.id, origin_of(error))


async def _review(action_id: int, effects: list[Declaration] | None = None) -> bool:
    """False if it is to be approved and lacks `effects`, which are slow to find."""
    async with locked_action(action_id) as action:
        needs = action.needs
        await action.store(needs)
        if needs.is_expired:
            await action.audit(EXPIRY, "action.expired", saw=action.proposals)
            answer = action.kind.rejection(EXPIRY_COMMENT)
            await deliver(Reply.checked(action, Verdict.EXPIRED, answer, EXPIRY, EXPIRY_COMMENT))
        elif needs.is_met and action.rules.are_steady and not action.is_quarantined:
            if effects is None:
                return False
            # A rule now asks for no more than the operators have already given to these arguments.
            detail = {"saw": action.proposals, "approved_by": needs.approvers}
            await action.audit(RULES, "action.completed", **detail)
            await deliver_approval(action, needs, action.standing_answer, effects)
        elif needs.is_escalated and not action.is_escalated:
            await action.audit("escalation", "action.escalated", groups=needs.named_groups)
            await announce(ActionEvent.ESCALATED, [action.id])
        else:
            await action.announce_update(needs)
    return True
