"""One run of many steps, which a standby that falls behind has the start of and not the rest."""

from tests.chaos.nodes import chain

STEPS = [f"step{number}" for number in range(30)]


def build():
    return chain(*STEPS).compile()


async def play(client):
    await client.turn()


def check(thread):
    yield from thread.each_turn_logged(*STEPS)


def check_set_back(thread):
    for turn in thread.turns:
        if thread.status_of(turn) == "success":
            yield from thread.logged(turn, *STEPS)
