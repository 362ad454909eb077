"""Pausing, migrating and resuming gives what the new code gives from the start.

A failure names its seed. `MIGRATION_SEEDS=300 pytest` tries more of them.
"""

import operator
import os
import random
from dataclasses import dataclass, replace
from typing import Annotated

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START
from langgraph.types import Command, Send, interrupt

from consistency import AddField, ConvertField, RenameField, RenameNode, versioned
from consistency.records.graph_schemas import record_schema
from consistency.versions import rewrite
from consistency.versions.stored import load_threads
from consistency.versions.sweep import try_thread
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")

SEEDS = range(int(os.environ.get("MIGRATION_SEEDS", 10)))
KINDS = ["work", "ask", "ask twice", "subgraph", "send"]


@dataclass(frozen=True)
class Version:
    """The same program under other names and in another unit."""

    price: str = "price"
    total: str = "total"
    prefix: str = "n"
    unit: int = 1
    extras: tuple = ()

    def after(self, rng, number, nodes):
        """The next version, and the migration to it."""
        match rng.choice(["field", "reducer", "nodes", "unit", "add", "function"]):
            case "field":
                return replace(self, price=f"price{number}"), [
                    RenameField(self.price, f"price{number}")
                ]
            case "reducer":
                return replace(self, total=f"total{number}"), [
                    RenameField(self.total, f"total{number}")
                ]
            case "nodes":
                renames = [RenameNode(self.prefix + n, f"v{number}_{n}") for n in nodes]
                return replace(self, prefix=f"v{number}_"), renames
            case "unit":
                scale = [ConvertField(name, lambda n: n * 10) for name in (self.price, self.total)]
                return replace(self, unit=self.unit * 10), scale
            case kind:
                name = f"extra{number}"
                add = AddField(name, 7) if kind == "add" else lambda old: old | {name: 7}
                return replace(self, extras=(*self.extras, name)), [add]

    def build(self, layers):
        fields = {self.price: int, self.total: Annotated[int, operator.add]}
        schema = state(**fields, **dict.fromkeys(self.extras, int))
        nodes, edges, before = {}, [], START
        for depth, kinds in enumerate(layers):
            names = [f"{self.prefix}{depth}{place}" for place in range(len(kinds))]
            gather = f"{self.prefix}{depth}"
            nodes[gather] = lambda s: {self.price: s[self.price] + s[self.total] + self.unit}
            for place, (name, kind) in enumerate(zip(names, kinds, strict=True)):
                nodes[name] = self.node(kind, f"{depth}{place}", state(**fields))
                edges.append((before, self.sender(name) if kind == "send" else name))
            edges.append((names, gather))
            before = gather
        return graph_of(schema, nodes, edges)

    def sender(self, name):
        def send(s):
            return [Send(name, {self.price: s[self.price] * n}) for n in (1, 2)]

        send.__name__ = f"to_{name}"  # A node's branches must differ in name.
        return send

    def node(self, kind, label, schema):
        def add(s):
            questions = {"work": 0, "ask twice": 2}.get(kind, 1)
            answers = [interrupt(f"{label} {n}") for n in range(questions)]
            return {self.total: s[self.price] * (1 + sum(answers))}

        if kind != "subgraph":
            return add
        inner = graph_of(schema, {f"{self.prefix}inner": add})
        return lambda s: {self.total: inner.invoke({self.price: s[self.price]})[self.total]}

    def input(self):
        return {self.price: 3 * self.unit} | dict.fromkeys(self.extras, 7)


def answer_to(question):
    return sum(map(ord, question)) % 5


def on_plain_langgraph(graph, first_input):
    graph, config = graph.copy({"checkpointer": InMemorySaver()}), {"thread_id": "t"}
    result = graph.invoke(first_input, config)
    while asked := result.get("__interrupt__"):
        result = graph.invoke(Command(resume={q.id: answer_to(q.value) for q in asked}), config)
    return result


@pytest.mark.parametrize("seed", SEEDS)
async def test_migrated_thread_ends_as_the_new_code_would_from_the_start(seed):
    rng = random.Random(seed)
    layers = [rng.choices(KINDS, k=rng.randint(1, 3)) for _ in range(2)]
    layers[0].append("ask")
    nodes = ["inner", *(f"{depth}{place}" for depth in "01" for place in ("", *"0123"))]
    version, migrations = Version(), {}
    thread = Thread(version.build(layers))
    assert await thread.run(version.input()) is None

    while questions := await thread.questions():
        for _ in range(rng.choice([0, 1, 1, 2]) if migrations else 2):
            number = len(migrations) + 1
            version, migrations[number] = version.after(rng, number, nodes)
        thread.deploy(versioned(version.build(layers), migrations))
        if rng.random() < 0.3:  # As a backfill does it.
            await record_schema(thread.deployment.schema)
            trial = await try_thread(thread.deployment, *await load_threads([thread.key]))
            assert await rewrite.apply([trial.result])
        chosen = rng.sample(questions, rng.randint(1, len(questions)))
        assert await thread.run(resume={q.interrupt_id: answer_to(q.value) for q in chosen}) is None

    assert thread.count("statemigration")
    assert await thread.values() == on_plain_langgraph(version.build(layers), version.input())
