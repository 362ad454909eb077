"""Two questions in one node, and one in the next. Each answer names the question it is for."""

import asyncio

from langgraph.types import interrupt

from tests.chaos.evidence import WRONG_ANSWER
from tests.chaos.nodes import chain, duration

QUESTIONS = ["first", "second", "third"]


def build():
    async def ask(state, question):
        answer = interrupt(question)
        await asyncio.sleep(duration(state, question))
        return f"{state['op']}:{question}={answer}"

    async def ask_two(state):
        return {"log": [await ask(state, "first"), await ask(state, "second")]}

    async def ask_one(state):
        return {"log": [await ask(state, "third")]}

    return chain(ask_two, ask_one).compile()


async def play(client):
    # A web process of release 0.1.0 does not note that it has sent a question.
    may_be_bare = client.api.is_upgraded
    request = await client.turn()
    while questions := request.result.get("__interrupt__"):
        answer = questions[0]["value"]
        is_bare = may_be_bare and client.random.randrange(2)
        resume = answer if is_bare else {questions[0]["id"]: answer}
        request = await client.run({"command": {"resume": resume}})


def check(thread):
    asked = [each["value"] for r in thread.ended for each in r.result.get("__interrupt__", [])]
    if asked != QUESTIONS:
        yield WRONG_ANSWER, f"the client was asked {asked}"
    for entry in thread.log:
        question, answer = entry.partition(":")[2].split("=")
        if question != answer:
            yield WRONG_ANSWER, f"the {question} question got the answer to the {answer}"
    yield from thread.each_turn_logged(*(f"{each}={each}" for each in QUESTIONS), are_told=False)
