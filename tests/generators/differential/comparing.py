"""Playing one seed on both sides, and comparing them after each command."""

import asyncio
import pprint
from random import Random

from tests.generators.differential.commands import Command, random_command
from tests.generators.differential.differences import ExpectedThread
from tests.generators.differential.features import features_of
from tests.generators.differential.plans import random_plan
from tests.generators.differential.seen import Failed, Refused
from tests.generators.differential.served import ServedThread

COMMANDS = 7
SECONDS = 90


class Comparison:
    def __init__(self, sdk, folder, plan):
        self.plan = plan
        self.expected, self.served = ExpectedThread(plan, folder), ServedThread(sdk, plan, folder)
        self.commands, self.features = [], set()
        self.is_over = False

    async def start(self):
        await self.served.create()
        await self.expected.look()

    async def step(self, command):
        self.commands.append(command)
        expected, served = self.expected, self.served
        stops_first, forks = await expected.stops_first_at_gate(command), expected.forks(command)
        if command.at is not None:
            await self.compare_histories()
        wanted = await expected.send(command)
        reply = await served.send(command)
        if stops_first and not isinstance(reply.result, Failed):
            _same("nodes run at a shut gate", served.journal.take(), [])
            _same("status at a shut gate", (await served.look()).status, "interrupted")
            reply = await served.send(Command(broken=command.broken))
        seen, ran = await served.look(), expected.journal.take()
        _same("reply", reply, wanted)
        _same("nodes run", served.journal.take(), ran)
        if await expected.is_spoilt():
            await self._repair()
            return
        wanted_seen = await expected.look()
        for part in seen._fields:
            _same(part, getattr(seen, part), getattr(wanted_seen, part))
        self.features |= features_of(self.plan, command, forks, reply, ran, seen)

    async def compare_histories(self):
        """Only before a fork and at the end, as reading them is slow and they only grow."""
        _same("history", await self.served.read_history(), self.expected.read_history())

    async def _repair(self):
        """A node has stored an amount that its own schema refuses. LangGraph cannot go on."""
        self.is_over = True
        edit = Command(edit={"amount": 5}, as_node=next(iter(self.plan["nodes"])))
        repair = edit if len(self.commands) % 2 else Command(input={"amount": 5})
        self.commands.append(repair)
        reply = await self.served.send(repair)
        assert reply.result not in (Refused(422), Failed("ValidationError")), "no repair"
        assert isinstance((await self.served.look()).values["amount"], int), "no repair"
        self.features.add("repair")

    def report(self):
        plan = pprint.pformat(self.plan, width=120, sort_dicts=False)
        commands = "\n".join(map(repr, self.commands))
        return f"{plan}\n{commands}\nInterlock's last reply: {self.served.raw}"


async def play(sdk, folder, seed):
    """Return the features that the seed exercised."""
    random = Random(seed)
    comparison = Comparison(sdk, folder, random_plan(random))
    try:
        async with asyncio.timeout(SECONDS):
            await comparison.start()
            while len(comparison.commands) < COMMANDS and not comparison.is_over:
                await comparison.step(random_command(random, comparison.plan, comparison.expected))
            if not comparison.is_over:
                await comparison.compare_histories()
    except Exception as error:
        error.add_note(f"Seed {seed}:\n{comparison.report()}")
        raise
    return comparison.features


def _same(what, served, expected):
    if served != expected:
        raise AssertionError(f"{what}:\n  Interlock {served}\n  expected  {expected}")
