"""The examples' chat model: the one named in `$AGENT_MODEL`, or else a script."""

import os
from collections.abc import Callable
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult

LABEL = "[Scripted model]"

Script = Callable[[list[BaseMessage]], AIMessage]


def chat_model(script: Script) -> BaseChatModel:
    if name := os.environ.get("AGENT_MODEL", "").strip():
        from langchain.chat_models import init_chat_model  # Slow to import.

        model: BaseChatModel = init_chat_model(name)
        return model
    return ScriptedModel(script=script)


class ScriptedModel(BaseChatModel):
    """Replies by a fixed rule, and says so in every reply."""

    script: Script

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Any, **options: Any) -> "ScriptedModel":
        return self  # The script knows its tools.

    def _generate(self, messages: list[BaseMessage], *args: Any, **options: Any) -> ChatResult:
        reply = self.script(messages)
        reply.content = f"{LABEL} {reply.text}".strip()
        return ChatResult(generations=[ChatGeneration(message=reply)])
