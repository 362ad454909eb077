"""Delivers each answer to the question that it was given for.

LangGraph hands out a task's answers in the order in which `interrupt()` is reached. So the answer
to one call in a `ToolNode` can approve another call, and a node that runs again and asks for more
money gets the approval of the old amount. Here each question has an address, and each answer is
stored under the address of its question.

A migration cannot convert an answer, since only the node knows what its values mean. It marks the
answer as `crossed` instead. A crossed answer about the arguments is valid only if the node asks
exactly the same question again. An edit is never valid after a conversion: a discount of 0 that an
operator edited to 5 euros is still asked about as 0 in cents, and must not become 5 cents.
"""

import functools
import hashlib
import json
import threading
from typing import Any, Literal

from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from consistency.base.langgraph_internals.interrupts import (
    answers_given,
    interrupt_with,
    stock_interrupt,
    store_answers,
)
from consistency.base.run_context import from_run
from consistency.base.values.errors import UnstorableValue
from consistency.base.values.jsonform import to_plain
from consistency.records.question import Address, Crossed

TO = "interlock:to"
# For imported threads, which have no addresses. An open question is identified by its value, and
# the answers that its task had received before the import by their order.
BY_VALUE, IN_ORDER = "value:", "in order"

# Whether an answer depends on its question's arguments, edits them, or neither.
Concerns = Literal["arguments", "edit"] | None


class TaskAnswers:
    """The answers that one execution of a task was given. Its tool calls may run on threads."""

    def __init__(self, given: list[Any]) -> None:
        self.given = given
        self._used: set[int] = set()
        self._kept = 0
        self._lock = threading.Lock()

    def take(self, address: Address, value: Any) -> int | None:
        with self._lock:
            has_passed_over = False
            for number in self.unused():
                stored = self.given[number]
                if _is_for(address, value, stored, has_passed_over):
                    self._used.add(number)
                    return number
                has_passed_over = True
        return None

    def unused(self) -> list[int]:
        return [number for number in range(len(self.given)) if number not in self._used]

    def keep(self, count: int, config: Any) -> None:
        """Store the first `count` answers with the task. Each write replaces the previous one."""
        with self._lock:
            self._kept = max(self._kept, count)
            if self._kept:
                store_answers(config, self.given[: self._kept])


class AskedQuestions:
    """The questions that an attempt's tasks have asked. Nodes find this in the run context."""

    def __init__(self) -> None:
        # Keyed by the `id()` of an interrupt, and of a list of answers. The values keep those
        # objects alive, so that no id is reused.
        self._asked: dict[int, tuple[Interrupt[Any], Address, TaskAnswers]] = {}
        self._answers: dict[int, TaskAnswers] = {}

    def address_of(self, asked: Interrupt[Any]) -> Address | None:
        if id(asked) not in self._asked:
            return None
        _, address, answers = self._asked[id(asked)]
        return address | {"unused": unused} if (unused := answers.unused()) else address

    def has_taken(self, config: Any, number: int) -> bool:
        """Whether the running task has asked the question that its answer `number` is for."""
        answers = self._answers.get(id(answers_given(config)))
        return answers is not None and number not in answers.unused()

    def ask(self, config: Any, address: Address, value: Any, **options: Any) -> Any:
        given = answers_given(config)
        answers = self._answers.setdefault(id(given), TaskAnswers(given))
        own = answers.take(address, value)
        # Show LangGraph only this question's answer, or else that every answer is used up.
        shown, place = (given, len(given)) if own is None else ([given[own]["answer"]], 0)
        try:
            answer = interrupt_with(config, shown, place, value, **options)
        except GraphInterrupt as pause:
            asked = pause.args[0][0]
            self._asked[id(asked)] = asked, address, answers
            answers.keep(len(given), config)
            raise
        # Do not store later answers yet: their own questions may still find them invalid.
        answers.keep((own or 0) + 1, config)
        return answer


def addressed(answer: Any, address: Address | None, *, is_exact: bool, concerns: Concerns) -> Any:
    if address is None:
        return answer
    to = address["exact"] if is_exact else address["asker"]
    return {TO: to, "answer": answer, "exact": address["exact"], "concerns": concerns}


def mark_migrated(stored: Any, crossed: Crossed | None) -> Any:
    """Mark an addressed answer as given before a migration."""
    if not (crossed and isinstance(stored, dict) and TO in stored):
        return stored
    return stored if stored.get("crossed") == "conversion" else stored | {"crossed": crossed}


def address_by_value(value: Any) -> Address:
    to = BY_VALUE + _digest(value)
    return Address(asker=to, exact=to)


def in_order(answer: Any) -> Any:
    return {TO: IN_ORDER, "answer": answer}


def ask(value: Any, name: str, terms: Any, **options: Any) -> Any:
    """Like `interrupt(value)`. An exact answer is valid only while `terms` stay the same."""
    if (questions := from_run(AskedQuestions)) is None:
        return stock_interrupt(value, **options)
    config = get_config()
    tool_call = config.get("metadata", {}).get("lc_tool_call_id")
    asker = [tool_call, name]
    address = Address(asker=_digest(asker), exact=_digest([asker, terms]))
    if tool_call:
        address["tool_call"] = tool_call
    return questions.ask(config, address, value, **options)


@functools.wraps(stock_interrupt)
def interrupt(value: Any, **options: Any) -> Any:
    return ask(value, "", value, **options)


def _digest(value: Any) -> str:
    """Hash the JSON form, since that is what an operator is shown."""
    try:
        shown = json.dumps(to_plain(value), sort_keys=True)
    except UnstorableValue:
        return ""  # Saving the question will fail, and name its node.
    return hashlib.sha256(shown.encode()).hexdigest()[:32]


def _is_for(address: Address, value: Any, stored: Any, has_passed_over: bool) -> bool:
    to = stored.get(TO) if isinstance(stored, dict) else None
    if to is None:
        return False
    is_exact = False
    if crossed := stored.get("crossed"):
        concerns = stored["concerns"] if "concerns" in stored else _may_concern(stored["answer"])
        if (crossed, concerns) == ("conversion", "edit"):
            return False
        # A question whose own answer is now invalid must not take the next question's answer.
        is_exact = bool(concerns) or has_passed_over
        to = stored.get("exact", to) if is_exact else to
    if isinstance(to, str) and to.startswith(BY_VALUE):
        return to == address_by_value(value)["exact"]
    return to == address["exact"] or (not is_exact and to in (IN_ORDER, address["asker"]))


def _may_concern(answer: Any) -> bool:
    """Guess `concerns` for an answer that lacks it: an imported one, or one from release 0.1.0."""
    if isinstance(answer, dict) and answer.get("approved") is False:
        return False
    parts = answer.get("decisions", [answer]) if isinstance(answer, dict) else answer
    has_args = isinstance(parts, list) and any(
        isinstance(each, dict)
        and ("edited_action" in each or each.get("type") in ("accept", "edit"))
        for each in parts
    )
    return has_args or any(map(str.isdigit, str(answer)))
