"""Makes the functional API store a task's result before the next task starts."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from langchain_core.callbacks import AsyncCallbackHandler


class DurableFirst(AsyncCallbackHandler):
    """Delays each task of a functional graph until `settle` has stored all earlier work.

    LangGraph waits like this between a StateGraph's steps, but not between functional tasks.
    """

    raise_error = True
    run_inline = True
    ignore_llm = ignore_chat_model = ignore_retriever = ignore_agent = True

    def __init__(self, settle: Callable[[], Awaitable[None]]) -> None:
        self.settle = settle
        self.loop = asyncio.get_running_loop()

    @property
    def ignore_chain(self) -> bool:
        # Tasks start on the run's loop. Anything else is a runnable inside a sync task.
        return asyncio._get_running_loop() is not self.loop

    async def on_chain_start(self, *args: Any, **kwargs: Any) -> None:
        await self.settle()
