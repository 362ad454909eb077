"""A pending action in words: what is asked, and what each button will do."""

from dataclasses import dataclass, field
from typing import Any

from consistency.approvals.kind import END_TURN, Kind, Proposal
from consistency.approvals.kinds import Gate, PlainQuestion, kind_of
from consistency.approvals.models import PendingAction
from consistency.approvals.question import Question
from consistency.approvals.tool_kinds import AgentInbox
from consistency.values.errors import UnreadableValue
from consistency.values.jsonform import to_json
from portal.admin.showing import table_rows


@dataclass(frozen=True)
class Wording:
    proposals: list[Proposal] = field(default_factory=list)
    approving: str = ""
    rejecting: str = ""
    takes_answer: bool = False
    schema: dict[str, Any] | None = None
    raw: Any = None
    # Why the question cannot be shown, if it cannot.
    fault: str = ""

    @property
    def summary(self) -> str:
        if self.fault:
            return "This question cannot be read."
        return " ".join(each.description or _in_line(each.args) for each in self.proposals)


def wording_of(action: PendingAction) -> Wording:
    try:
        question = Question.load(bytes(action.question))
    except UnreadableValue as error:
        return Wording(fault=str(error))
    kind = kind_of(question)
    return Wording(
        proposals=kind.proposals(),
        approving=_approving(kind),
        rejecting=_rejecting(kind),
        takes_answer=isinstance(kind, PlainQuestion),
        schema=question.response_schema,
        raw={"nodes": question.nodes, **question.as_interrupt()},
    )


def _in_line(args: Any) -> str:
    return ", ".join(f"{name}: {to_json(value).decode()}" for name, value in table_rows(args))


def _approving(kind: Kind) -> str:
    if isinstance(kind, Gate):
        return "lets the graph go on past this gate."
    if isinstance(kind, PlainQuestion):
        return "resumes the graph with your answer, or with true if you type none."
    if (count := len(kind.proposals())) > 1:
        return f"lets the agent go ahead with these {count} actions, with exactly these arguments."
    return "lets the agent go ahead with exactly these arguments."


def _rejecting(kind: Kind) -> str:
    if kind.rejection("") is END_TURN:
        return "ends this turn. Nothing more runs, and the thread's other questions are closed."
    if not isinstance(kind, AgentInbox):
        return "tells the agent no, with your comment. The agent decides what to do next."
    return "tells the agent no. The agent decides what to do next."
