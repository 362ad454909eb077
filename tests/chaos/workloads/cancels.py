"""A run is cancelled or rolled back at a random moment, and the thread takes another turn."""

import asyncio

from tests.chaos.evidence import Violation
from tests.chaos.nodes import chain

STEPS = ["one", "two", "three"]
CANCEL_IGNORED = Violation("cancels not honoured")


def build():
    return chain(*STEPS).compile()


async def play(client):
    async def cancel(request):
        await asyncio.sleep(client.random.uniform(0, 0.6))
        action = request.notes["cancel"] = client.random.choice(["interrupt", "rollback"])
        path = f"/runs/{request.run_id}/cancel?action={action}"
        # 409: too late to roll back, or rolled back by an earlier try whose reply was lost.
        request.notes["cancel_reply"] = (await client.call("POST", path, allow=[409])).status

    await client.turn(meanwhile=cancel)
    await client.turn()


def check(thread):
    for turn in thread.turns:
        entries = [entry for entry in thread.log if entry.startswith(f"{turn.op}:")]
        is_whole = "cancel" not in turn.notes or thread.status_of(turn) == "success"
        if is_whole:
            yield from thread.logged(turn, *STEPS)
        if turn.notes.get("cancel") == "rollback":
            if entries and (turn.notes.get("cancel_reply") == 202 or not is_whole):
                yield CANCEL_IGNORED, f"a rollback left {entries}"
        elif turn.result is not None and not set(entries) <= set(turn.told_log):
            yield CANCEL_IGNORED, f"{turn.op} went on after its end was reported: {entries}"
