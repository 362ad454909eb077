"""What the agent does when no model is set: look up Lisbon, then email the address it was given."""

import re
import uuid

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from ..model import LABEL


def script(messages: list[BaseMessage]) -> AIMessage:
    last = messages[-1]
    request = next(each.text for each in reversed(messages) if each.type == "human")
    address = re.search(r"[\w.+-]+@[\w-]+(\.[\w-]+)+", request)
    if not address:
        return AIMessage("Give me an email address, and I will send it our hotels in Lisbon.")
    if not isinstance(last, ToolMessage):
        return _call("find_hotels", city="Lisbon")
    if last.name == "find_hotels":
        text = f"{LABEL} {last.text}"
        return _call("email_guest", to=address[0], subject="Hotels in Lisbon", text=text)
    return AIMessage("The email was not sent." if last.status == "error" else last.text)


def _call(tool: str, **args: str) -> AIMessage:
    return AIMessage("", tool_calls=[{"name": tool, "args": args, "id": uuid.uuid4().hex}])
