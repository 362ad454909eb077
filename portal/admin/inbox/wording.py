"""A pending action in words: what is asked, and what each button will do."""

from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from consistency.approvals.kind import Kind, Proposal
from consistency.approvals.kinds import Gate, PlainQuestion, kind_of
from consistency.approvals.models import PendingAction
from consistency.approvals.needs import Needs, Operator
from consistency.approvals.tool_kinds import AgentInbox
from consistency.base import payloads
from consistency.base.values.errors import UnreadableValue
from consistency.base.values.jsonform import to_json
from consistency.records.question import Question
from portal.admin.showing import table_rows
from portal.masking import Mask


@dataclass(frozen=True)
class Wording:
    mask: Mask
    proposals: list[Proposal] = field(default_factory=list)
    # The graph's original proposals. Empty unless an operator has edited them.
    asked: list[Proposal] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    approving: str = ""
    rejecting: str = ""
    takes_answer: bool = False
    takes_response: bool = False
    schema: dict[str, Any] | None = None
    raw: Any = None
    # Why the question cannot be shown, if it cannot.
    fault: str = ""
    # `proposals` with their secrets, which an edit must keep. Never for showing.
    unmasked: list[Proposal] = field(default_factory=list)
    # `schema` with its secrets, because an allowed answer may be a secret. Never for showing.
    unmasked_schema: dict[str, Any] | None = None

    @property
    def summary(self) -> str:
        if self.fault:
            return "This question cannot be read."
        if self.asked:  # The description was written for the arguments before the edit.
            return f"Edited. {self.arguments}"
        return " ".join(each.description or _in_line(each.args) for each in self.proposals)

    @property
    def with_originals(self) -> list[tuple[Proposal, Proposal | None]]:
        """Each proposal, and what the graph had asked for if that is different."""
        pairs = zip_longest(self.proposals, self.asked)
        return [(now, None if asked == now else asked) for now, asked in pairs]

    @property
    def arguments(self) -> str:
        return "; ".join(filter(None, (_in_line(each.args) for each in self.proposals)))


def wording_of(action: PendingAction, mask: Mask) -> Wording:
    try:
        question = Question.load(bytes(action.question))
        kind = kind_of(question)
        asked = proposals = kind.proposals()
        if action.edited_answer:
            proposals = kind.proposals_in(edited_answer := payloads.load(action.edited_answer))
    except UnreadableValue as error:
        return Wording(fault=str(error), mask=mask)
    is_plain = isinstance(kind, PlainQuestion)
    if is_plain and action.edited_answer:
        proposals = [*asked, Proposal("The proposed answer", {"answer": edited_answer})]
    mask.learn([question.value, *(each.args for each in (*asked, *proposals))])
    schema = mask.schema(question.response_schema)
    return Wording(
        proposals=[masked(each, mask) for each in proposals],
        asked=[masked(each, mask) for each in asked] if action.edited_answer else [],
        unmasked=proposals,
        mask=mask,
        nodes=question.nodes,
        approving=_approving(kind, is_edited=bool(action.edited_answer)),
        rejecting=_rejecting(kind),
        takes_answer=is_plain,
        takes_response=kind.response("words") is not None,
        schema=schema,
        unmasked_schema=question.response_schema,
        raw=mask.hide({"nodes": question.nodes, **question.as_interrupt()}),
    )


def masked(proposal: Proposal, mask: Mask) -> Proposal:
    args, description = mask.hide(proposal.args), mask.text(proposal.description)
    return replace(proposal, name=mask.text(proposal.name), args=args, description=description)


def _in_line(args: Any) -> str:
    return ", ".join(f"{name}: {to_json(value).decode()}" for name, value in table_rows(args))


def _approving(kind: Kind, *, is_edited: bool) -> str:
    if isinstance(kind, Gate):
        return "lets the graph go on past this gate."
    if isinstance(kind, PlainQuestion):
        if kind.question.response_schema and not is_edited:
            return "resumes the graph with your answer."
        usual = "the proposed one" if is_edited else "true"
        return f"resumes the graph with your answer, or with {usual} if you type none."
    if (place := kind.question.place) and place.get("is_before_edit"):
        return "lets the agent go on with the edited state, which may change these arguments."
    if (count := len(kind.proposals())) > 1 and not is_edited:
        return f"lets the agent go ahead with these {count} actions, with exactly these arguments."
    return "lets the agent go ahead with exactly these arguments."


def _rejecting(kind: Kind) -> str:
    if kind.ends_turn(kind.rejection("")):
        return "ends this turn. Nothing more runs, and the thread's other questions are closed."
    if not isinstance(kind, AgentInbox):
        return "tells the agent no, with your comment. The agent decides what to do next."
    return "tells the agent no. The agent decides what to do next."


def approving_in_words(wording: Wording, needs: Needs, operator: Operator) -> str:
    """What this operator's Approve would do."""
    if not needs.admits(operator):
        return f"Only members of {' or '.join(needs.named_groups)} may decide this action."
    if needs.approved_by(operator).is_met:
        return wording.approving
    if needs.is_helped_by(operator):
        return f"Adds your approval. The last one that it needs {wording.approving}"
    if needs.has_approved(operator):
        return "You have already approved this action. It needs someone else as well."
    return f"Your approval would not count: it waits for {needs.awaited_in_words}."


def approval_in_words(missing: int) -> str:
    return f"Your approval is recorded, and it needs {missing} more" if missing else "Approved"
