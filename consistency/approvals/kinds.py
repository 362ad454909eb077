"""Each kind of pause: what it proposes, what approving and rejecting it mean, what it accepts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from consistency.approvals.answers import check_schema, edited_args
from consistency.approvals.question import Question
from consistency.approvals.request import REQUEST_TYPE
from consistency.refusals import Conflict, Invalid
from consistency.values.jsonform import to_plain

LONGEST_NAME = 120
# In place of an answer: end the turn, since the node has no way to be told no.
END_TURN = object()


@dataclass(frozen=True)
class Proposal:
    """One thing that approving would allow."""

    name: str
    args: Any
    description: str = ""


class Kind(ABC):
    key: str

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

    def checked(self, answer: Any, by: str, comment: str) -> Any:
        """The answer as the node will get it. LangGraph would store a bad one for good."""
        check_schema(answer, self.question.response_schema)
        return answer

    @property
    def name(self) -> str:
        name = ", ".join(proposal.name for proposal in self.proposals())
        # A text column cannot hold NUL.
        return name.replace("\0", "\N{SYMBOL FOR NULL}").strip()[:LONGEST_NAME] or "question"


class Gate(Kind):
    """`interrupt_before` or `interrupt_after`. Its value is the state's `pending_action`."""

    key = "gate"

    def matches(self) -> bool:
        return self.question.is_gate

    def proposals(self) -> list[Proposal]:
        nodes = ", ".join(self.question.nodes)
        return [Proposal(nodes, self.value, f"The graph has stopped before {nodes}.")]

    def approval(self) -> Any:
        return None

    def rejection(self, comment: str) -> Any:
        return END_TURN

    def checked(self, answer: Any, by: str, comment: str) -> Any:
        if answer is not None:
            raise Conflict(
                "The thread waits at a static gate, which takes no answer. "
                "To pass it, start a run with no input and no resume."
            )


class ApprovalRequest(Kind):
    key = "approval"

    def matches(self) -> bool:
        return _has(self.value, action=str, args=dict) and self.value.get("type") == REQUEST_TYPE

    def proposals(self) -> list[Proposal]:
        return [_proposal(self.value["action"], self.value["args"], self.value)]

    def approval(self) -> Any:
        return True

    def rejection(self, comment: str) -> Any:
        return False

    def checked(self, answer: Any, by: str, comment: str) -> Any:
        if isinstance(answer, bool):
            answer = {"approved": answer}
        fields = {"approved": "boolean", "args": "object", "comment": "string"}
        schema = {
            "type": "object",
            "properties": {name: {"type": kind} for name, kind in fields.items()},
            "required": ["approved"],
            "additionalProperties": False,
        }
        check_schema(answer, schema, 'Send true, false or {"approved", "args", "comment"}.')
        return {
            "approved": answer["approved"],
            "args": edited_args(self.value["args"], answer.get("args", {})),
            "by": by,
            "comment": answer.get("comment", comment),
        }


class ToolBatch(Kind):
    """`HumanInTheLoopMiddleware`, which asks about all of a message's tool calls at once."""

    key = "tool_batch"

    def matches(self) -> bool:
        return (
            _has(self.value, action_requests=list, review_configs=list)
            and all(_has(call, name=str, args=dict) for call in self.value["action_requests"])
            and all(
                _has(review, action_name=str, allowed_decisions=list)
                for review in self.value["review_configs"]
            )
        )

    def proposals(self) -> list[Proposal]:
        return [_proposal(call["name"], call["args"], call) for call in self._calls]

    def approval(self) -> Any:
        return {"decisions": [{"type": "approve"} for _ in self._calls]}

    def rejection(self, comment: str) -> Any:
        if any("reject" not in self._allowed(call) for call in self._calls):
            return END_TURN
        return {"decisions": [_tool_rejection(comment) for _ in self._calls]}

    def checked(self, answer: Any, by: str, comment: str) -> Any:
        decisions = {
            "type": "array",
            "prefixItems": [_decision_schema(self._allowed(call)) for call in self._calls],
        }
        schema = {"type": "object", "properties": {"decisions": decisions}}
        check_schema(answer, schema | {"required": ["decisions"]})
        if len(answer["decisions"]) != len(self._calls):
            raise Invalid(f"Send one decision for each of the {len(self._calls)} tool calls.")
        return answer

    @property
    def _calls(self) -> list[dict[str, Any]]:
        return list(self.value["action_requests"])

    def _allowed(self, call: dict[str, Any]) -> list[str]:
        for review in self.value["review_configs"]:
            if review["action_name"] == call["name"]:
                return list(review["allowed_decisions"])
        return ["approve", "edit", "reject"]


class ToolCall(Kind):
    """`HumanInTheLoopMiddleware` with `interrupt_mode="per_call"`."""

    key = "tool_call"

    def matches(self) -> bool:
        return _has(self.value, name=str, args=dict) and self.value.get("type") == "tool_approval"

    def proposals(self) -> list[Proposal]:
        return [_proposal(self.value["name"], self.value["args"], self.value)]

    def approval(self) -> Any:
        return {"type": "approve"}

    def rejection(self, comment: str) -> Any:
        try:
            return self.checked(_tool_rejection(comment), "", comment)
        except Invalid:
            return END_TURN


class AgentInbox(Kind):
    """The Agent Inbox shape, alone or in a list. The answer is always a list."""

    key = "agent_inbox"

    def matches(self) -> bool:
        return bool(self._requests) and all(
            _has(request, action_request=dict, config=dict)
            and _has(request["action_request"], action=str)
            for request in self._requests
        )

    def proposals(self) -> list[Proposal]:
        return [
            _proposal(each["action_request"]["action"], each["action_request"].get("args"), each)
            for each in self._requests
        ]

    def approval(self) -> Any:
        return [{"type": "accept", "args": each["action_request"]} for each in self._requests]

    def rejection(self, comment: str) -> Any:
        if all("ignore" in self._allowed(request) for request in self._requests):
            return [{"type": "ignore", "args": None} for _ in self._requests]
        return END_TURN

    def checked(self, answer: Any, by: str, comment: str) -> Any:
        responses = [
            {"type": "object", "properties": {"type": {"enum": allowed}}, "required": ["type"]}
            for allowed in map(self._allowed, self._requests)
        ]
        count = {"minItems": len(responses), "maxItems": len(responses)}
        check_schema(to_plain(answer), {"type": "array", "prefixItems": responses, **count})
        return answer

    @property
    def _requests(self) -> list[Any]:
        return list(self.value) if isinstance(self.value, list | tuple) else [self.value]

    def _allowed(self, request: dict[str, Any]) -> list[str]:
        flags = {"accept": "accept", "edit": "edit", "response": "respond", "ignore": "ignore"}
        return [kind for kind, flag in flags.items() if request["config"].get(f"allow_{flag}")]


class PlainQuestion(Kind):
    """Any other `interrupt()`."""

    key = "question"

    def matches(self) -> bool:
        return True

    def proposals(self) -> list[Proposal]:
        node = self.question.nodes[0]
        if isinstance(self.value, str):
            return [Proposal(node, None, self.value)]
        return [
            Proposal(self.value["action"] if _has(self.value, action=str) else node, self.value)
        ]

    def approval(self) -> Any:
        return True

    def rejection(self, comment: str) -> Any:
        return END_TURN


def kind_of(question: Question) -> Kind:
    kinds = (Gate, ApprovalRequest, ToolBatch, ToolCall, AgentInbox, PlainQuestion)
    return next(kind for cls in kinds if (kind := cls(question)).matches())


def _has(value: Any, **types: type) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(key), kind) for key, kind in types.items()
    )


def _proposal(name: str, args: Any, source: dict[str, Any]) -> Proposal:
    return Proposal(name, args, str(source.get("description") or ""))


def _tool_rejection(comment: str) -> dict[str, str]:
    return {"type": "reject", "message": comment} if comment else {"type": "reject"}


def _decision_schema(allowed: list[str]) -> dict[str, Any]:
    action = {
        "type": "object",
        "properties": {"name": {"type": "string"}, "args": {"type": "object"}},
        "required": ["name", "args"],
    }
    needs = {"edit": "edited_action", "respond": "message"}
    return {
        "type": "object",
        "properties": {
            "type": {"enum": allowed},
            "message": {"type": "string"},
            "edited_action": action,
        },
        "required": ["type"],
        "allOf": [
            {"if": {"properties": {"type": {"const": kind}}}, "then": {"required": [field]}}
            for kind, field in needs.items()
        ],
    }
