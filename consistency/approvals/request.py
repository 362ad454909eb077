"""Asking a person for approval from inside a node."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from consistency.approvals.addressing import ask
from consistency.approvals.policy import Policy

REQUEST_TYPE = "approval_request"


@dataclass(frozen=True)
class Decision:
    """The answer to `request_approval`. Act on `args`: they are what the approver saw.

    After a rejection they are the arguments that the node has just asked with.
    """

    approved: bool
    args: dict[str, Any]
    by: str = ""
    comment: str = ""

    def __bool__(self) -> bool:
        # Without this, `if request_approval(...):` would act on a rejection.
        return self.approved


def request_approval(
    action: str, args: Mapping[str, Any], *, description: str = "", policy: Policy | None = None
) -> Decision:
    """Pause until someone decides. The node then runs again from its start.

    If it then asks with other arguments or another policy, that is a new question.
    """
    if not isinstance(action, str) or not action:
        raise TypeError("request_approval needs the action's name as its first argument.")
    if not isinstance(args, Mapping) or not all(isinstance(name, str) for name in args):
        raise TypeError("request_approval needs the arguments as a dict with string keys.")
    if policy is not None and not isinstance(policy, Policy):
        raise TypeError("request_approval's policy must be a Policy.")
    terms = {"args": dict(args)} | ({"policy": policy.as_data()} if policy else {})
    asked = {"type": REQUEST_TYPE, "action": action, **terms, "description": description}
    answer = ask(asked, action, terms)
    if isinstance(answer, bool):
        answer = {"approved": answer}
    is_approved = answer["approved"] is True
    return Decision(
        approved=is_approved,
        # A rejection is valid for any arguments, so those that it came with may be out of date.
        args=answer.get("args", dict(args)) if is_approved else dict(args),
        by=answer.get("by", ""),
        comment=answer.get("comment", ""),
    )
