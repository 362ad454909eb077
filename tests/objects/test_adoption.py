"""Importing and exporting, with the worker's code in this process."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Annotated

import pytest
from langchain_core.messages import HumanMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, interrupt

from consistency import ConvertField, CorruptObject, RenameNode, idempotent_node, versioned
from consistency.base.errors import Conflict, Invalid
from consistency.operations.threads.erasing import erase_thread
from consistency.operations.threads.exporting import export_thread
from consistency.records.principal import Principal
from consistency.records.threads.rows import find_thread, thread_by_key
from consistency.schemas.errors import SchemaDrift
from portal.importing.importer import Importer, Result
from portal.importing.sources import opened
from tests.graphs import pauses
from tests.support.holds import extend, noise, sql
from tests.threads import test_going_back as back
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")

PLACE = {"configurable": {"thread_id": "thread"}}
FIXTURES = Path(__file__).parent / "format-1"
in_memory = InMemorySaver()


class Adopter(Thread):
    """A client with no thread yet."""

    def __init__(self, graph, version=None):
        super().__init__(graph)
        self.client = self.row.client_id
        sql("DELETE FROM consistency_thread WHERE id = %s", self.key)
        self.importer = Importer(self.client, "test", self.deployment, version, {})

    async def take(self, source):
        is_file = isinstance(source, Path)
        importer = self.importer
        result = await (
            importer.from_file(source) if is_file else importer.from_saver(source, "thread")
        )
        self.key = self.stored.key = (await find_thread(Principal(self.client), "thread")).id
        return result

    async def answer(self, answer):
        first = (await self.questions())[0]
        assert await self.run(resume={first.interrupt_id: answer}) is None

    @property
    def has_thread(self):
        return bool(sql("SELECT 1 FROM consistency_thread WHERE client_id = %s", self.client))


def elsewhere(graph, *inputs, saver=None):
    plain = graph.copy({"checkpointer": saver or InMemorySaver()})
    for each in inputs:
        plain.invoke(each, PLACE)
    return plain.checkpointer


@pytest.mark.parametrize("name", ["parallel", "functional", "gate_after", "inner_before", "refund"])
async def test_paused_thread_ends_as_one_that_began_here(name, monkeypatch):
    monkeypatch.setattr(pauses, "interrupt", interrupt)  # As when the portal loads a graph.
    graph = getattr(pauses, name)
    native, adopted = Thread(graph), Adopter(graph)
    await native.run({"given": None})
    assert await adopted.take(elsewhere(graph, {"given": None})) == Result.WAITING
    assert adopted.row.status == "interrupted"

    while asked := sorted(await native.questions(), key=lambda each: each.nodes):
        twins = sorted(await adopted.questions(), key=lambda each: each.nodes)
        assert [(q.nodes, q.value) for q in twins] == [(q.nodes, q.value) for q in asked]
        for thread, question in ((native, asked[0]), (adopted, twins[0])):
            answer = {} if question.is_gate else {"resume": {question.interrupt_id: True}}
            assert await thread.run(**answer) is None
    assert (adopted.row.status, await adopted.values()) == ("idle", await native.values())


async def test_earlier_answers_count_and_no_node_runs_at_import():
    calls = []

    def ask(_):
        calls.append(1)
        return {"said": [interrupt("First?"), interrupt("Second?"), interrupt("Third?")]}

    def pay(_):
        calls.append("paid")

    graph = graph_of(state(said=list), {"ask": ask, "pay": idempotent_node(pay)})
    source, thread = elsewhere(graph, {"said": []}, Command(resume="a")), Adopter(graph)
    await thread.take(source)
    assert (len(calls), [each.value for each in await thread.questions()]) == (2, ["Second?"])

    await thread.answer("b")
    await thread.answer("c")
    assert (await thread.values(), calls.count("paid")) == ({"said": ["a", "b", "c"]}, 1)


async def test_answer_does_not_go_to_a_question_that_has_changed():
    price = [5]
    graph = graph_of(state(said=str), {"ask": lambda _: {"said": interrupt(f"Pay {price[0]}?")}})
    thread = Adopter(graph)
    await thread.take(elsewhere(graph, {"said": ""}))
    price[0] = 500

    await thread.answer("yes")
    assert [each.value for each in await thread.questions()] == ["Pay 500?"]


async def test_thread_that_failed_elsewhere_waits_at_a_gate():
    divisor = [0]
    graph, source = graph_of(state(n=int), {"a": lambda _: {"n": 6 // divisor[0]}}), InMemorySaver()
    with pytest.raises(ZeroDivisionError):
        elsewhere(graph, {"n": 0}, saver=source)
    thread, divisor[0] = Adopter(graph), 2

    assert await thread.take(source) == Result.WAITING
    assert await thread.run() is None
    assert await thread.values() == {"n": 3}


async def test_copy_that_does_not_read_back_the_same_is_refused():
    class Fickle(dict):
        def __eq__(self, other):
            return False

        __ne__ = object.__ne__

    class Source(InMemorySaver):
        async def alist(self, config):
            for each in self.list(config):
                yield each._replace(metadata=Fickle(each.metadata))

    thread = Adopter(asker("ask"))
    with pytest.raises(Invalid, match="does not read back"):
        await thread.take(elsewhere(asker("ask"), {"n": 1}, saver=Source()))
    assert not thread.has_thread


def chat():
    schema = state(
        log=Annotated[list, DeltaChannel(extend)], said=Annotated[list, TranscriptChannel]
    )
    reply = {"log": [noise(1)], "said": [("ai", "ok")]}
    return graph_of(schema, {"reply": lambda _: reply})


async def test_history_comes_along_and_a_second_import_changes_nothing():
    turn = {"said": [("human", "hi")]}
    source, thread = elsewhere(chat(), turn, turn), Adopter(chat())
    assert await thread.take(source) == Result.IMPORTED

    theirs = [*chat().copy({"checkpointer": source}).get_state_history(PLACE)]
    ours = await thread.reading.history("", None, 99, None, None)
    assert [(s.values, s.next) for s in ours] == [(s.values, s.next) for s in theirs]
    assert await thread.run({"said": [HumanMessage("more")]}) is None
    assert [len(each) for each in (await thread.values()).values()] == [3, 6]
    assert await thread.take(source) == Result.PRESENT
    with pytest.raises(Conflict, match="moved on"):
        await thread.take(elsewhere(chat(), turn, saver=source))


def asker(node):
    return graph_of(
        state(n=int, said=str), {node: lambda s: {"said": f"{s['n']} {interrupt('?')}"}}
    )


async def test_old_state_is_migrated_and_state_that_does_not_fit_is_left_out():
    source = elsewhere(asker("ask"), {"n": 3})
    misfit = Adopter(asker("confirm"))
    with pytest.raises(SchemaDrift):
        await misfit.take(source)
    assert not misfit.has_thread

    changes = [RenameNode("ask", "confirm"), ConvertField("n", lambda n: n * 100)]
    newer = versioned(asker("confirm"), {1: changes})
    with pytest.raises(Invalid, match="--state-version"):
        await Adopter(newer).take(source)
    thread = Adopter(newer, version=1)
    await thread.take(source)
    await thread.answer("yes")
    assert await thread.values() == {"n": 300, "said": "300 yes"}


async def test_sqlite_file_is_only_read(tmp_path):
    path = tmp_path / "my threads?.db"
    with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
        elsewhere(asker("ask"), {"n": 1}, saver=SqliteSaver(connection))
        connection.executescript("ALTER TABLE writes DROP task_path; PRAGMA journal_mode=DELETE")
    before = path.read_bytes()

    async with opened(str(path), []) as source:
        assert source.names == ["thread"]
        assert await Adopter(asker("ask")).take(source.saver) == Result.WAITING
    assert (path.read_bytes(), [*tmp_path.iterdir()]) == (before, [path])


async def test_sources_by_import_path_and_those_that_are_none(tmp_path):
    elsewhere(asker("ask"), {"n": 1}, saver=in_memory)
    async with opened(f"{__name__}:in_memory", []) as source:
        assert (source.names, source.saver) == (["thread"], in_memory)

    mistakes = {
        f"{__name__}:PLACE": "not a checkpointer",
        "absent_module:saver": "Cannot import",
        str(tmp_path / "absent.db"): "no file",
        __file__: "not a database",
    }
    for mistake, message in mistakes.items():
        with pytest.raises(Invalid, match=message):
            async with opened(mistake, []):
                pass


async def test_exported_thread_goes_on_elsewhere(tmp_path):
    original, path = Thread(asker("ask")), tmp_path / "a.thread"
    await original.run({"n": 1})
    data = (await export_thread(await thread_by_key(original.key), "test")).dump()
    await erase_thread(original.key, "test")

    thread = Adopter(asker("ask"))
    path.write_bytes(data[:-1])
    with pytest.raises(CorruptObject, match="truncated"):
        await thread.take(path)
    path.write_bytes(data)
    assert await thread.take(path) == Result.WAITING
    await thread.answer("yes")
    assert await thread.values() == {"n": 1, "said": "1 yes"}


async def test_thread_that_could_repeat_an_effect_is_not_exported():
    nodes = {"pay": idempotent_node(lambda _: {}, name="pay"), "ask": lambda _: interrupt("?")}
    thread = Thread(graph_of(state(n=int), nodes))
    await thread.run({"n": 1})
    with pytest.raises(Conflict, match="could repeat"):
        await export_thread(await thread_by_key(thread.key), "test")


def stored_graph():
    """What wrote the stored fixtures. Neither it nor they may change."""
    schema = state(note=str, log=Annotated[list, DeltaChannel(extend)])
    inner = graph_of(state(note=str), {"ask": lambda s: {"note": s["note"][:4] + interrupt("?")}})
    return graph_of(schema, {"begin": lambda _: {"log": [1]}, "inner": inner})


async def test_stored_export_of_format_1_opens():
    thread = Adopter(stored_graph())
    assert await thread.take(FIXTURES / "export.thread") == Result.WAITING
    assert (await thread.values())["note"] == "note" * 100
    await thread.answer("!")
    assert await thread.values() == {"note": "note!", "log": [1]}


def test_stored_objects_of_format_1_open(s3, url):
    for path in (FIXTURES / "thread").iterdir():
        s3.overwrite(url, f"thread/{path.name}", path.read_bytes())
    graph = stored_graph().copy({"checkpointer": s3.saver(url)})

    assert graph.get_state(PLACE).values["note"] == "note" * 100
    assert graph.invoke(Command(resume="!"), PLACE) == {"note": "note!", "log": [1]}


@pytest.mark.parametrize("go_back", [back.by_edit, back.by_goto, back.by_fork])
async def test_going_back_over_imported_steps_sends_an_effect_only_if_that_is_chosen(go_back):
    paid = []

    def charge(state):
        paid.append(state["amount"])

    adopted = Adopter(back.shop(idempotent_node(charge)))
    await adopted.take(elsewhere(back.shop(charge), {"amount": 100}))

    assert "copied or imported" in await go_back(adopted)
    assert paid == [100]
    assert await adopted.run(repeat_effects=True) is None
    assert (await adopted.run({"amount": 5}), paid) == (None, [100, 100, 5])
