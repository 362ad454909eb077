"""Crashing a graph at every step and effect boundary, and comparing with an undisturbed run."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.types import Command

from consistency.base.langgraph_internals.names import RESUME
from consistency.base.locks.errors import FencedOut
from consistency.effects.errors import OutcomeUnknown
from consistency.effects.records import EffectKind, Status
from consistency.testing.thread import LocalThread


@dataclass(frozen=True)
class CrashReport:
    # Every point at which the graph was crashed.
    boundaries: list[str]
    problems: list[str]
    # The crashes after which an operator would have had to settle an effect.
    needed_operator: list[str]

    def assert_clean(self) -> None:
        if self.problems:
            raise AssertionError("\n".join(self.problems))


def check_crashes(
    graph: Any,
    input: Any,
    *,
    answers: Sequence[Any] = (),
    reset: Callable[[], object] = lambda: None,
    observe: Callable[[], Any] = lambda: None,
    ignore: Collection[str] = (),
    **thread_options: Any,
) -> CrashReport:
    """Run once undisturbed, then once more for each boundary, crashing there and recovering.

    `answers` go to the graph's questions in turn. `reset` is called before each run, and `observe`
    after it: have it return what your fake provider has seen, which is how an unprotected effect is
    caught. Fields in `ignore` may differ between runs, and so may the ids of messages.
    """

    def play(crash_at: str | None) -> tuple[LocalThread, dict[str, Any], bool]:
        reset()
        thread = LocalThread(graph, **thread_options)
        thread.process.crash_at = crash_at
        needed_operator = _play(thread, input, list(answers))
        findings = _findings(thread, ignore) | {"observe()": _frozen(observe())}
        return thread, findings, needed_operator

    undisturbed, expected, _ = play(None)
    report = CrashReport(list(undisturbed.process.boundaries), [], [])
    if unstable := _differences(expected, play(None)[1]):
        report.problems.extend(f"Even with no crash, {each}" for each in unstable)
        return report
    for boundary in report.boundaries:
        try:
            _, found, needed_operator = play(boundary)
        except (Exception, OutcomeUnknown) as error:
            report.problems.append(f"After a crash {boundary}, the run failed: {error!r}")
            continue
        report.problems.extend(
            f"After a crash {boundary}, {each}" for each in _differences(expected, found)
        )
        if needed_operator:
            report.needed_operator.append(boundary)
    return report


def _play(thread: LocalThread, input: Any, answers: list[Any]) -> bool:
    """Act as client, worker and truthful operator. Return whether the operator was needed."""
    needed_operator = _complete(
        thread, lambda: None if thread.saver.storage["local"][""] else input
    )
    while answers and thread.graph.get_state(thread.config).interrupts:
        needed_operator |= _answer(thread, thread.answering(answers.pop(0)))
    return needed_operator


def _answer(thread: LocalThread, command: Command[Any]) -> bool:
    before = _answers(thread)
    return _complete(thread, lambda: command if _answers(thread) == before else None)


def _complete(thread: LocalThread, next_input: Callable[[], Any]) -> bool:
    process, has_recovered, needed_operator = thread.process, False, False
    while True:
        try:
            with contextlib.suppress(FencedOut):
                thread.attempt(next_input())
            if not process.has_crashed:
                return needed_operator
            process.has_crashed, process.crash_at, has_recovered = False, None, True
        except OutcomeUnknown:
            if needed_operator or not has_recovered:
                raise
            needed_operator = True
            for entry in thread.store.entries.values():
                if entry.status == Status.STARTED:
                    truth = Status.DONE if entry.lost_result else Status.NOT_PERFORMED
                    entry.finish(truth, entry.lost_result)


def _answers(thread: LocalThread) -> list[Any]:
    stored = (write for writes in thread.saver.writes.values() for write in writes.values())
    return [(task, value) for task, channel, value, _ in stored if channel == RESUME]


def _findings(thread: LocalThread, ignore: Collection[str]) -> dict[str, Any]:
    values = thread.values
    fields = values if isinstance(values, Mapping) else {"result": values}
    entries = thread.store.entries.values()
    done = Counter(
        entry.intent.name
        for entry in entries
        if entry.status == Status.DONE and entry.intent.kind is not EffectKind.MODEL
    )
    return {
        **{
            f"field {name!r}": _frozen(value)
            for name, value in fields.items()
            if name not in ignore
        },
        **{f"the number of times that {name} happens": count for name, count in done.items()},
    }


def _frozen(value: Any) -> Any:
    """A copy that later runs cannot change, without the ids that messages get at random."""
    if isinstance(value, BaseMessage):
        return value.model_copy(update={"id": None})
    if isinstance(value, Mapping):
        return {key: _frozen(item) for key, item in value.items()}
    return [_frozen(item) for item in value] if isinstance(value, list | tuple) else value


def _differences(expected: dict[str, Any], found: dict[str, Any]) -> list[str]:
    return [
        f"{name} is {found.get(name)!r}, not {expected.get(name)!r}."
        for name in expected | found
        if expected.get(name) != found.get(name)
    ]
