"""Who may decide an action, and for how long."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

LONGEST_WAIT = timedelta(days=3650)


@dataclass(frozen=True)
class Policy:
    """Only operators may decide: `approvals` different ones, from `group` if one is named.

    After `expires_in` the action is rejected. After `escalate_after` a notice goes out, and members
    of the group `escalate_to` may decide as well. Spans are timedeltas or seconds.
    """

    group: str | None = None
    approvals: int = 1
    expires_in: timedelta | float | None = None
    escalate_after: timedelta | float | None = None
    escalate_to: str | None = None

    def __post_init__(self) -> None:
        if type(self.approvals) is not int or not 1 <= self.approvals <= 100:
            raise ValueError("approvals must be a whole number from 1 to 100.")
        for name in ("group", "escalate_to"):
            group = getattr(self, name)
            if group is not None and not (isinstance(group, str) and group.isprintable() and group):
                raise ValueError(f"{name} must be the name of a group.")
        for name in ("expires_in", "escalate_after"):
            seconds = self.seconds(name)
            if seconds is not None and not 0 < seconds <= LONGEST_WAIT.total_seconds():
                raise ValueError(f"{name} must be more than nothing, and at most ten years.")
        expiry, escalation = self.seconds("expires_in"), self.seconds("escalate_after")
        if self.escalate_to and escalation is None:
            raise ValueError("escalate_to needs escalate_after.")
        if expiry and escalation and escalation >= expiry:
            raise ValueError("escalate_after must be shorter than expires_in.")

    def seconds(self, span: str) -> float | None:
        value = getattr(self, span)
        if value is None:
            return None
        return value.total_seconds() if isinstance(value, timedelta) else float(value)

    def as_data(self) -> dict[str, Any]:
        return vars(self) | {span: self.seconds(span) for span in ("expires_in", "escalate_after")}

    def groups_at(self, age: float) -> list[str] | None:
        """The groups that may decide an action this many seconds old. None is any operator."""
        if self.group is None:
            return None
        is_escalated = age >= (self.seconds("escalate_after") or float("inf"))
        return [self.group, self.escalate_to] if is_escalated and self.escalate_to else [self.group]

    def admits(self, groups: Collection[str], age: float) -> bool:
        allowed = self.groups_at(age)
        return allowed is None or any(group in groups for group in allowed)


def policy_of(rule: Any) -> Policy:
    """The policy of a `Rule`, or of a row of its table."""
    group, escalate_to = rule.group or None, rule.escalate_to or None
    return Policy(group, rule.approvals, rule.expires_in, rule.escalate_after, escalate_to)
