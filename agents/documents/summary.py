"""The model call, which both versions of the pipeline make."""

import textwrap

from langchain_core.messages import AIMessage, BaseMessage

from ..model import chat_model


def opening_words(messages: list[BaseMessage]) -> AIMessage:
    return AIMessage(textwrap.shorten(messages[-1].text, 160))


model = chat_model(script=opening_words)


async def summary_of(text: str) -> str:
    reply = await model.ainvoke([("system", "Summarise this in two sentences."), ("user", text)])
    return str(reply.text)
