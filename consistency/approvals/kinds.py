"""Gates, `request_approval` and plain questions, and telling the kinds of pause apart."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from consistency.approvals.addressing import Concerns
from consistency.approvals.answers import check_schema
from consistency.approvals.conditions import as_number
from consistency.approvals.edits import edited_args, edited_value
from consistency.approvals.kind import END_TURN, Edits, Kind, Proposal, description_in, has
from consistency.approvals.policy import Policy
from consistency.approvals.request import REQUEST_TYPE
from consistency.approvals.tool_kinds import AgentInbox, ToolBatch, ToolCall
from consistency.base.values.jsonform import to_plain
from consistency.records.question import Question


class Gate(Kind):
    """`interrupt_before` or `interrupt_after`. Its value is the state's `pending_action`.

    Its answer is the fields to write before the gate opens, if any.
    """

    key = "gate"

    def matches(self) -> bool:
        return self.question.is_gate

    def proposals(self) -> list[Proposal]:
        nodes = ", ".join(self.question.nodes)
        description = f"The graph has stopped before {nodes}."
        return [Proposal(nodes, self.value, description, is_editable=self.value is not None)]

    def approval(self) -> Any:
        return None

    def rejection(self, comment: str) -> Any:
        return END_TURN

    def proposals_in(self, answer: Any) -> list[Proposal]:
        (proposal,) = self.proposals()
        return [replace(proposal, args=answer["pending_action"]) if answer else proposal]

    def _edited(self, answer: Any, edits: Edits, refused: Collection[int], comment: str) -> Any:
        return {"pending_action": edited_value(self.proposals_in(answer)[0].args, edits[0])}

    def granted(self, name: str, answer: Any) -> list[tuple[int, Any]]:
        return [(0, self.proposals_in(answer)[0].args)] if name in self.question.nodes else []


class ApprovalRequest(Kind):
    key = "approval"
    is_exact = True

    def matches(self) -> bool:
        return has(self.value, action=str, args=dict) and self.value.get("type") == REQUEST_TYPE

    def proposals(self) -> list[Proposal]:
        asked = self.value
        return [Proposal(asked["action"], asked["args"], description_in(asked), is_editable=True)]

    @property
    def policy(self) -> Policy | None:
        try:
            return Policy(**self.value["policy"]) if "policy" in self.value else None
        except (TypeError, ValueError):
            return Policy()  # Not from `request_approval`. It still asks for an operator.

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
        args = self._args_in(answer)
        return {
            "approved": answer["approved"],
            **({"args": args} if answer["approved"] else {}),
            "by": by,
            "comment": answer.get("comment", comment),
        }

    def proposals_in(self, answer: Any) -> list[Proposal]:
        return [replace(self.proposals()[0], args=self._args_in(answer))]

    def _edited(self, answer: Any, edits: Edits, refused: Collection[int], comment: str) -> Any:
        return {"approved": True, "args": edited_args(self._args_in(answer), edits[0])}

    def is_refusal(self, answer: Any) -> bool:
        return (answer["approved"] if isinstance(answer, dict) else answer) is not True

    def granted(self, name: str, answer: Any) -> list[tuple[int, Any]]:
        return [] if self.is_refusal(answer) else super().granted(name, answer)

    def _args_in(self, answer: Any) -> dict[str, Any]:
        edits = answer.get("args", {}) if isinstance(answer, dict) else {}
        return edited_args(self.value["args"], edits)


class PlainQuestion(Kind):
    """Any other `interrupt()`."""

    key = "question"

    def matches(self) -> bool:
        return True

    def proposals(self) -> list[Proposal]:
        node = self.question.nodes[0]
        if isinstance(self.value, str):
            return [Proposal(node, None, self.value)]
        return [Proposal(self.value["action"] if has(self.value, action=str) else node, self.value)]

    def approval(self) -> Any:
        return True

    def rejection(self, comment: str) -> Any:
        return END_TURN

    def refuses_any(self, answer: Any) -> bool:
        """Recognises only the plainest rejections. The node may know others."""
        said = _verdict_in(answer)
        return said is False or (isinstance(said, str) and said.strip().lower() == "no")

    def may_refuse(self, answer: Any) -> bool:
        said = _verdict_in(answer)
        return said is not True and str(said).strip().lower() != "yes"

    def concerns(self, answer: Any) -> Concerns:
        """Words mean the same after a migration. A number or a field's value may not."""
        given, shown = list(_parts_of(to_plain(answer))), _parts_of(to_plain(self.value))
        has_number = any(as_number(str(part)) is not None for _, part in given)
        repeated = {name for name, _ in given if name} & {name for name, _ in shown}
        return "arguments" if has_number or repeated else None

    def granted(self, name: str, answer: Any) -> list[tuple[int, Any]]:
        # Only the node knows whether any other answer is a yes.
        return super().granted(name, answer) if answer is True else []


def _verdict_in(answer: Any) -> Any:
    return answer.get("approved") if isinstance(answer, dict) else answer


def _parts_of(plain: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each single value at any depth, with the name of its field."""
    if isinstance(plain, dict):
        for key, inner in plain.items():
            yield from _parts_of(inner, key)
    elif isinstance(plain, list):
        for inner in plain:
            yield from _parts_of(inner, name)
    else:
        yield name, plain


def kind_of(question: Question) -> Kind:
    kinds = (Gate, ApprovalRequest, ToolBatch, ToolCall, AgentInbox, PlainQuestion)
    return next(kind for cls in kinds if (kind := cls(question)).matches())
