"""What an open action still needs. Decisions, deadlines, pages and notices all read it here."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from consistency.approvals.policy import Policy


@dataclass(frozen=True)
class Operator:
    id: int
    name: str
    groups: Collection[str] = ()


class Given(NamedTuple):
    """An approval, with the groups that its operator had and the action's age at the time."""

    operator: Operator
    age: float


@dataclass(frozen=True)
class Requirement:
    """How far one policy has been met."""

    # A member of any of these groups may approve. Empty if any operator may.
    groups: list[str]
    approvals: int
    given: int

    @property
    def missing(self) -> int:
        return self.approvals - self.given

    def implies(self, other: "Requirement") -> bool:
        """Whether meeting this requirement also meets `other`."""
        is_narrower = not other.groups or (self.groups and {*self.groups} <= {*other.groups})
        return bool(is_narrower) and self.missing >= other.missing


@dataclass(frozen=True)
class Needs:
    # Each must be met. With none, the action is not governed, and one approval or answer will do.
    policies: Sequence[Policy]
    # The approvals of the current revision, oldest first.
    approvals: Sequence[Given] = ()
    # Seconds since the action opened.
    age: float = 0

    @property
    def unmet(self) -> list[Requirement]:
        """Two approvals from finance also meet a plain `Policy()`, which is then left out."""
        kept: list[Requirement] = []
        requirements = map(self._requirement, self.policies)
        for each in sorted(requirements, key=lambda r: (-r.missing, len(r.groups) or math.inf)):
            if each.missing > 0 and not any(other.implies(each) for other in kept):
                kept.append(each)
        return kept

    @property
    def missing(self) -> int:
        """The fewest further approvals that could be enough."""
        return max((each.missing for each in self.unmet), default=0)

    @property
    def is_met(self) -> bool:
        return bool(self.approvals) and not self.unmet

    @property
    def approvals_needed(self) -> int:
        return max((policy.approvals for policy in self.policies), default=0)

    @property
    def approvers(self) -> list[str]:
        return [each.operator.name for each in self.approvals]

    @property
    def awaited_groups(self) -> list[str]:
        """The groups whose approval is still needed. Empty if any operator may approve."""
        groups = [each.groups for each in self.unmet]
        return sorted({group for each in groups for group in each}) if all(groups) else []

    @property
    def awaited_in_words(self) -> str:
        """Such as "finance or leads, and legal"."""
        return ", and ".join(" or ".join(each.groups) or "an operator" for each in self.unmet)

    @property
    def named_groups(self) -> list[str]:
        """Every group that a policy lets decide now, whether or not it has approved."""
        return sorted({group for each in self.policies for group in each.groups_at(self.age) or ()})

    @property
    def expires_in(self) -> float | None:
        """Seconds from when the action opened, like `escalates_in`."""
        return min(self._durations("expires_in"), default=None)

    @property
    def escalates_in(self) -> float | None:
        return min(
            (each for each in self._durations("escalate_after") if each > self.age), default=None
        )

    @property
    def is_expired(self) -> bool:
        return any(each <= self.age for each in self._durations("expires_in"))

    @property
    def is_escalated(self) -> bool:
        return any(each <= self.age for each in self._durations("escalate_after"))

    def admits(self, operator: Operator) -> bool:
        """Whether the operator may decide at all."""
        return not self.policies or any(p.admits(operator.groups, self.age) for p in self.policies)

    def has_approved(self, operator: Operator) -> bool:
        return any(each.operator.id == operator.id for each in self.approvals)

    def approved_by(self, operator: Operator) -> "Needs":
        if self.has_approved(operator):
            return self
        return replace(self, approvals=[*self.approvals, Given(operator, self.age)])

    def is_helped_by(self, operator: Operator) -> bool:
        """Whether the operator's approval would complete the action, or bring that nearer."""
        after = self.approved_by(operator)
        return after.is_met or after.unmet != self.unmet

    def _requirement(self, policy: Policy) -> Requirement:
        given = sum(policy.admits(each.operator.groups, each.age) for each in self.approvals)
        return Requirement(policy.groups_at(self.age) or [], policy.approvals, given)

    def _durations(self, name: str) -> list[float]:
        return [span for policy in self.policies if (span := policy.seconds(name))]
