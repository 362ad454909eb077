"""What each member of the team says when no model is set."""

from langchain_core.messages import AIMessage, BaseMessage

from ..model import LABEL


def researcher(messages: list[BaseMessage]) -> AIMessage:
    return AIMessage(f"A placeholder note. {messages[-1].text}")


def writer(messages: list[BaseMessage]) -> AIMessage:
    brief = messages[-1].text
    ending = " Please reply by Friday." if "Critique:" in brief else ""
    return AIMessage(f"A placeholder email. {brief.splitlines()[0]}.{ending}")


def critic(messages: list[BaseMessage]) -> AIMessage:
    is_ready = "Please reply" in messages[-1].text
    advice = "It is ready." if is_ready else "Say what the reader should do."
    review = {"verdict": "accept" if is_ready else "revise", "advice": f"{LABEL} {advice}"}
    return AIMessage("", tool_calls=[{"name": "Review", "args": review, "id": "review"}])
