"""Expiring and escalating actions, and applying changed rules to them. Any worker does this."""

import logging

from consistency.approvals import updates as action_updates
from consistency.approvals.models import Verdict
from consistency.approvals.replies import Reply
from consistency.approvals.signals import ActionEvent, announce
from consistency.base.connections import postgres
from consistency.base.errors import Refused
from consistency.base.values.errors import UnreadableValue
from consistency.effects.declaration import Declaration
from consistency.operations.decide import deliver, deliver_approval, locked_action
from consistency.records.runs.outcome import origin_of
from consistency.unfinished.due import effects_for

logger = logging.getLogger(__name__)

EXPIRY, RULES = "expiry", "rules"
EXPIRY_COMMENT = "No one decided in time."


async def review_due_actions() -> None:
    while due := await action_updates.take_due_for_review():
        for action in due:
            try:
                if not await _review(action):
                    await _review(action, await effects_for(action))
            except Refused:
                pass  # The action has just been decided, or its thread is being edited.
            except UnreadableValue as error:
                logger.info("Action %s cannot be reviewed: %s", action, error)
            except postgres.DatabaseDown:
                raise
            except Exception as error:
                # If this were raised, the action would block the rest of its batch every time.
                logger.error("Reviewing action %s raised %s.", action, origin_of(error))


async def _review(action_id: int, effects: list[Declaration] | None = None) -> bool:
    """Return False if the action can go ahead and needs `effects`, which are slow to find."""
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
            # A rule has changed, and the approvals already given are now enough.
            detail = {"saw": action.proposals, "approved_by": needs.approvers}
            await action.audit(RULES, "action.completed", **detail)
            await deliver_approval(action, needs, action.current_answer, effects)
        elif needs.is_escalated and not action.is_escalated:
            await action.audit("escalation", "action.escalated", groups=needs.named_groups)
            await announce(ActionEvent.ESCALATED, [action.id])
        else:
            await action.announce_update(needs)
    return True
