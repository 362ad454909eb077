"""The approvals that a test has given, for effects declared with `approval=`."""

from typing import Any

from consistency.approvals.kinds import kind_of
from consistency.effects.permission import Grant
from consistency.records.question import Question


class MemoryGrants:
    """A `GrantStore` in memory."""

    def __init__(self) -> None:
        self._answers: list[tuple[Question, Any]] = []
        self._slots: dict[tuple[int, int, str], str] = {}

    def add(self, question: Question, answer: Any) -> None:
        self._answers.append((question, answer))

    def end_turn(self) -> None:
        self._answers.clear()
        self._slots.clear()

    async def has_spent(self, slot: str) -> bool:
        return slot in self._slots.values()

    async def grants(self, name: str) -> list[Grant]:
        return [
            Grant(action, number, args)
            for action, (question, answer) in reversed(list(enumerate(self._answers)))
            for number, args in kind_of(question).granted(name, answer)
        ]

    async def spend(self, grant: Grant, effect: str, slot: str) -> bool:
        return self._slots.setdefault((grant.action, grant.proposal, effect), slot) == slot
