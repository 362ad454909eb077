"""Getting each answer to the tool call that asked for it.

The calls in one `ToolNode` share a task, and LangGraph hands a task's answers out in the order in
which `interrupt()` happens to be reached. So the answer given to one tool can approve another.
Here a question notes its call, and its answer is stored under that call's id.
"""

import dataclasses
import functools
from collections import Counter
from typing import Any

import langgraph.types
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from consistency.langgraph_private import (
    CONFIG_KEY_CHECKPOINTER,
    CONFIG_KEY_SCRATCHPAD,
    CONFIG_KEY_SEND,
    RESUME,
)

FOR_CALL = "interlock:tool_call"

_stock_interrupt = langgraph.types.interrupt


class ToolQuestions:
    """What an attempt's tool calls have asked. Its checkpointer carries it."""

    def __init__(self) -> None:
        self._asked: list[tuple[Interrupt[Any], str]] = []
        # By the identity of a task's scratchpad, which is kept so that the id is not reused.
        self._used: dict[int, tuple[object, Counter[str]]] = {}

    def call_of(self, asked: Interrupt[Any]) -> str | None:
        return next((call for each, call in self._asked if each is asked), None)

    def ask(self, config: Any, call: str, value: Any, **options: Any) -> Any:
        task = config["configurable"]
        scratchpad = task[CONFIG_KEY_SCRATCHPAD]
        given = scratchpad.resume
        own = [each["answer"] for each in given if _is_for(call, each)]
        used = self._used.setdefault(id(scratchpad), (scratchpad, Counter()))[1]
        # Show LangGraph only this call's next answer, or else that every answer is used up.
        shown, place = ([own[used[call]]], 0) if used[call] < len(own) else (given, len(given))
        used[call] += 1
        view = dataclasses.replace(scratchpad, resume=shown, interrupt_counter=lambda: place)
        alone = {CONFIG_KEY_SCRATCHPAD: view, CONFIG_KEY_SEND: lambda writes: None}
        token = var_child_runnable_config.set(config | {"configurable": task | alone})
        try:
            answer = _stock_interrupt(value, **options)
        except GraphInterrupt as pause:
            self._asked.append((pause.args[0][0], call))
            if given:
                task[CONFIG_KEY_SEND]([(RESUME, given)])
            raise
        finally:
            var_child_runnable_config.reset(token)
        task[CONFIG_KEY_SEND]([(RESUME, given)])
        return answer


def addressed(answer: Any, call: str | None) -> Any:
    return answer if call is None else {FOR_CALL: call, "answer": answer}


@functools.wraps(_stock_interrupt)
def interrupt(value: Any, **options: Any) -> Any:
    config = var_child_runnable_config.get() or {}
    call = config.get("metadata", {}).get("lc_tool_call_id")
    saver = config.get("configurable", {}).get(CONFIG_KEY_CHECKPOINTER)
    questions: ToolQuestions | None = getattr(saver, "tool_questions", None)
    if call is None or questions is None:
        return _stock_interrupt(value, **options)
    return questions.ask(config, call, value, **options)


def install() -> None:
    """Call it before graph code imports `interrupt`. LangGraph has no hook for this."""
    langgraph.types.interrupt = interrupt


def _is_for(call: str, stored: Any) -> bool:
    return isinstance(stored, dict) and stored.get(FOR_CALL) == call
