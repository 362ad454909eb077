"""A static gate, which the client passes in some turns and leaves shut in others."""

from tests.chaos.evidence import GATE_PASSED
from tests.chaos.nodes import chain


def build():
    return chain("draft", "send", "file").compile(interrupt_before=["send"])


async def play(client):
    for _ in range(2):
        turn = await client.turn()
        if client.random.random() < 0.6:
            await client.run({}, passes=turn.op)


def check(thread):
    passed = {request.notes.get("passes") for request in thread.accepted}
    for turn in thread.turns:
        sent = f"{turn.op}:send"
        if sent in turn.told_log or (sent in thread.log and turn.op not in passed):
            yield GATE_PASSED, f"{sent} ran before any client let it"
        yield from thread.logged(turn, "draft", *(["send", "file"] if turn.op in passed else []))
