"""Turns a reply into a stored decision, and into the spec of the run that delivers it."""

import re
from dataclasses import dataclass, replace
from typing import Any

from consistency.approvals.actions import OpenAction
from consistency.approvals.addressing import addressed, mark_migrated
from consistency.approvals.kind import END_TURN
from consistency.approvals.models import Verdict
from consistency.approvals.signals import ActionEvent, announce
from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Invalid
from consistency.records.question import Answer
from consistency.records.runs.spec import RunSpec

INTERRUPT_ID = re.compile("[0-9a-f]{32}")

RECORD = """
WITH action AS (
    UPDATE consistency_pendingaction SET status = 'decided', closed_at = now()
    WHERE id = %(action)s RETURNING id
)
INSERT INTO consistency_decision (action_id, run_id, verdict, decided_by, detail)
SELECT id, %(run)s, %(verdict)s, %(by)s, %(detail)s FROM action
"""


@dataclass(frozen=True)
class Reply:
    action: OpenAction
    verdict: Verdict
    answer: Any
    by: str
    comment: str = ""
    # A client's answer that names no question.
    is_bare: bool = False

    @classmethod
    def checked(
        cls, action: OpenAction, verdict: Verdict, answer: Any, by: str, comment: str = ""
    ) -> "Reply":
        if answer is not END_TURN:
            answer = action.kind.checked(answer, by, comment)
        return cls(action, verdict, answer, by, comment)

    @property
    def ends_turn(self) -> bool:
        return self.action.kind.ends_turn(self.answer)

    def add_to(self, spec: RunSpec) -> None:
        question, kind = self.action.question, self.action.kind
        has_pending_action = question.is_gate and question.value is not None
        if self.ends_turn:
            if spec.steers:
                raise Conflict(
                    "Rejecting a question that was asked before a state edit ends the turn. "
                    "Send it without an update or a goto."
                )
            cleared = {"pending_action": None, "human_approved": False}
            spec.end_turn = cleared if has_pending_action else {}
        elif question.gate:
            update = {**(self.answer or {}), "human_approved": True} if has_pending_action else {}
            spec.passes.append({**question.gate, "update": update})
        elif question.place:
            place = question.place
            # A bare answer after a state edit is meant for whatever the node asks next.
            may_be_outdated = place.get("is_before_edit", False) and not self.is_bare
            is_guarded = may_be_outdated or kind.is_exact or self.action.rules.concern(kind)
            # A rejection is never exact, or a node whose arguments vary could not be rejected.
            is_exact = is_guarded and not kind.is_refusal(self.answer)
            address, concerns = place.get("address"), kind.concerns(self.answer)
            if may_be_outdated and address is None:
                place = place | {"is_withdrawn": True}  # The node may no longer ask this.
            value = addressed(self.answer, address, is_exact=is_exact, concerns=concerns)
            value = mark_migrated(value, place.get("crossed"))
            answer = Answer(interrupt_id=question.interrupt_id, value=value, place=place)
            if kind.refuses_any(self.answer):
                answer["is_no"] = True
            elif kind.may_refuse(self.answer):
                answer["may_be_no"] = True
            spec.answers.append(answer)

    async def record(self, run: int) -> None:
        answer = {} if self.answer is END_TURN else {"answer": self.answer}
        await postgres.fetch(
            RECORD,
            action=self.action.id,
            run=run,
            verdict=self.verdict.value,
            by=self.by,
            detail=payloads.dump({**answer, "comment": self.comment}),
        )
        event = ActionEvent.EXPIRED if self.verdict == Verdict.EXPIRED else ActionEvent.DECIDED
        await announce(event, [self.action.id])


def replies_to(actions: list[OpenAction], resume: Any, by: str) -> list[Reply]:
    """Bind a client's `resume`, one answer or a map from interrupt ids, to the open questions."""
    if not actions:
        raise Conflict("No question is waiting on this thread. It may have been answered already.")
    by_id = {action.question.interrupt_id: action for action in actions}
    is_bare = not (isinstance(resume, dict) and resume and all(map(INTERRUPT_ID.fullmatch, resume)))
    if is_bare:
        asked = [action for action in actions if not action.question.is_gate] or actions[:1]
        if len(asked) > 1:
            ids = ", ".join(action.question.interrupt_id for action in asked)
            raise Invalid(f"Several questions are waiting, so resume by interrupt id: {ids}.")
        resume = {asked[0].question.interrupt_id: resume}
    if unknown := resume.keys() - by_id.keys():
        raise Conflict(
            f"Question {min(unknown)} is not waiting. It may have been answered already."
        )
    if any(by_id[key].question.is_gate and value is not None for key, value in resume.items()):
        raise Conflict(
            "The thread waits at a static gate, which takes no answer. "
            "To pass it, start a run with no input and no resume."
        )
    return [
        replace(Reply.checked(by_id[key], Verdict.ANSWERED, value, by), is_bare=is_bare)
        for key, value in resume.items()
    ]
