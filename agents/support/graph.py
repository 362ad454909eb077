"""A plain `create_agent`. The only Interlock code in it is `idempotent_tools`."""

import functools
from typing import Any

from langchain_core.tools import tool

from consistency import idempotent_tools

from ..booking import provider
from ..model import chat_model
from .script import script


@tool
async def find_hotels(city: str) -> str:
    """List the hotels in a city."""
    hotels = await provider.find_hotels(city)
    return ", ".join(each["name"] for each in hotels) or f"No hotels in {city}."


@tool
async def email_guest(to: str, subject: str, text: str) -> str:
    """Send a guest an email."""
    email_id = await provider.create("/emails", {"to": to, "subject": subject, "text": text})
    return f"Sent as {email_id}."


@functools.cache
def make_agent() -> Any:
    """A factory, so that start-up does not wait for LangChain to be imported."""
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware

    return create_agent(
        chat_model(script),
        [find_hotels, *idempotent_tools([email_guest], approval="email_guest")],
        system_prompt="You help a hotel agency's staff to answer their guests.",
        middleware=[HumanInTheLoopMiddleware({"email_guest": True})],
        name="support",
    )
