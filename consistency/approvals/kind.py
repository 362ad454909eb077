"""What all kinds of pause have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from consistency.approvals.addressing import Concerns
from consistency.approvals.answers import check_schema
from consistency.approvals.policy import Policy
from consistency.base.errors import Invalid
from consistency.base.values.jsonform import to_json
from consistency.records.question import Question

LONGEST_NAME = 120
# Stands for an answer when a node has no way to receive a rejection, so the turn ends instead.
END_TURN = object()

# Changed arguments, as JSON values, by the number of their proposal.
Edits = Mapping[int, Mapping[str, Any]]


@dataclass(frozen=True)
class Proposal:
    """One thing that approving would allow."""

    name: str
    args: Any
    description: str = ""
    is_editable: bool = False
    # JSON Schema of the arguments, if the question gives one.
    schema: dict[str, Any] | None = None
    # In a batch: whether this call can be refused on its own, and whether it has been.
    is_refusable: bool = False
    is_refused: bool = False


class Kind(ABC):
    key: str
    # Whether an approval is valid only for exactly the same question, even if no rule names it.
    # False by default, since a graph may word its question differently each time the node runs.
    is_exact = False

    def __init__(self, question: Question) -> None:
        self.question = question
        self.value = question.value

    @abstractmethod
    def matches(self) -> bool: ...

    @abstractmethod
    def proposals(self) -> list[Proposal]: ...

    @abstractmethod
    def approval(self) -> Any: ...

    @abstractmethod
    def rejection(self, comment: str) -> Any: ...

    def response(self, text: str) -> Any:
        """The answer that replies with free text, or None if this kind takes no text."""
        return None

    @property
    def policy(self) -> Policy | None:
        return None

    def checked(self, answer: Any, by: str, comment: str) -> Any:
        """Validate and return the node's answer. LangGraph would store an invalid one for ever."""
        check_schema(answer, self.question.response_schema)
        return answer

    def proposals_in(self, answer: Any) -> list[Proposal]:
        """The proposals with the changes that a valid answer makes to them."""
        return self.proposals()

    def edited(self, answer: Any, edits: Edits, refused: Collection[int], comment: str) -> Any:
        """An approving answer with further changes."""
        proposals = self.proposals_in(answer)
        if not all(0 <= n < len(proposals) and proposals[n].is_editable for n in edits):
            raise Invalid("These arguments cannot be edited.")
        if not all(0 <= n < len(proposals) and proposals[n].is_refusable for n in refused):
            raise Invalid("This call cannot be refused on its own.")
        return self._edited(answer, edits, refused, comment)

    def _edited(self, answer: Any, edits: Edits, refused: Collection[int], comment: str) -> Any:
        return answer

    def is_refusal(self, answer: Any) -> bool:
        return all(proposal.is_refused for proposal in self.proposals_in(answer))

    def refuses_any(self, answer: Any) -> bool:
        return self.is_refusal(answer) or any(p.is_refused for p in self.proposals_in(answer))

    def may_refuse(self, answer: Any) -> bool:
        """Whether the answer might be a rejection that only the node can recognise."""
        return False

    def ends_turn(self, answer: Any) -> bool:
        """After a state edit the node may skip its question, and do what was rejected."""
        place = self.question.place
        is_before_edit = bool(place and place.get("is_before_edit"))
        return answer is END_TURN or (is_before_edit and self.refuses_any(answer))

    def concerns(self, answer: Any) -> Concerns:
        """How the answer depends on the arguments, which decides if it survives a migration."""
        if self.is_refusal(answer):
            return None
        pairs = zip(self.proposals(), self.proposals_in(answer), strict=True)
        is_edit = any(to_json(asked.args) != to_json(given.args) for asked, given in pairs)
        return "edit" if is_edit else "arguments"

    def granted(self, name: str, answer: Any) -> list[tuple[int, Any]]:
        """The number and arguments of each proposal of this name that an approval allows."""
        return [
            (number, proposal.args)
            for number, proposal in enumerate(self.proposals_in(answer))
            if proposal.name == name and not proposal.is_refused
        ]

    @property
    def name(self) -> str:
        name = ", ".join(proposal.name for proposal in self.proposals())
        # A text column cannot hold NUL.
        return name.replace("\0", "\N{SYMBOL FOR NULL}").strip()[:LONGEST_NAME] or "question"


def has(value: Any, **types: type) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(key), kind) for key, kind in types.items()
    )


def description_in(source: dict[str, Any]) -> str:
    return str(source.get("description") or "")
