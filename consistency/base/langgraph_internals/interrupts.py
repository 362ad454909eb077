"""Replacing LangGraph's `interrupt()`, and choosing the answer that the original returns."""

import dataclasses
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import langgraph.types
from langchain_core.runnables.config import var_child_runnable_config

from consistency.base.langgraph_internals.names import (
    CONFIG_KEY_SCRATCHPAD,
    CONFIG_KEY_SEND,
    RESUME,
)

stock_interrupt = langgraph.types.interrupt


def replace_interrupt(replacement: Callable[..., Any]) -> None:
    """LangGraph has no hook for this, so replace the name in every module that has imported it."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get("interrupt") is stock_interrupt:
            vars(module)["interrupt"] = replacement


def answers_given(config: Any) -> list[Any]:
    """The answers to the running task. Each execution of a task has one such list."""
    answers: list[Any] = config["configurable"][CONFIG_KEY_SCRATCHPAD].resume
    return answers


def store_answers(config: Any, answers: list[Any]) -> None:
    """Store the answers as a write of the running task, replacing its earlier answers."""
    config["configurable"][CONFIG_KEY_SEND]([(RESUME, answers)])


def interrupt_with(config: Any, answers: list[Any], number: int, value: Any, **options: Any) -> Any:
    """Call LangGraph's `interrupt()` as the task's question `number`, and store nothing."""
    task = config["configurable"]
    view = dataclasses.replace(
        task[CONFIG_KEY_SCRATCHPAD], resume=answers, interrupt_counter=lambda: number
    )
    alone = {CONFIG_KEY_SCRATCHPAD: view, CONFIG_KEY_SEND: lambda writes: None}
    token = var_child_runnable_config.set(config | {"configurable": task | alone})
    try:
        return stock_interrupt(value, **options)
    finally:
        var_child_runnable_config.reset(token)
