"""Which keys of a client's input are refused, and which graphs go on ignoring them."""

import pytest
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph
from langgraph.types import Send
from pydantic import BaseModel, ConfigDict, Field

from consistency import (
    Policy,
    RemoveField,
    RenameField,
    idempotent_node,
    request_approval,
    versioned,
)
from consistency.base.errors import Invalid
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")

State = state(cents=int, note=str | None)


def idle(_):
    return None


def ask(state):
    request_approval("pay", {}, policy=Policy())


def plain(schema=State, **schemas):
    return StateGraph(schema, **schemas).add_node("work", idle).add_edge(START, "work").compile()


async def refusal(thread, input=None, **order):
    with pytest.raises(Invalid) as refused:
        await thread.send(input, **order)
    return str(refused.value)


@pytest.mark.parametrize(
    "graph",
    [
        graph_of(State, {"charge": idempotent_node()(idle)}),
        graph_of(State, {"ask": ask}),
        versioned(plain(), {}),
        graph_of(State, {"inner": versioned(plain(), {1: []})}),
    ],
)
async def test_graph_whose_actions_matter_refuses_any_unknown_key(graph):
    assert "The nearest is 'cents'" in await refusal(Thread(graph), {"cnets": 1})
    assert await Thread(graph, ignore_keys=["cnets"]).run({"cents": 1, "cnets": 1}) is None


async def test_other_graph_refuses_only_a_field_that_it_once_had():
    thread = Thread(plain(state(cents=int, notes=str)))
    assert await thread.run({"cents": 1}) is None
    thread.deploy(plain())

    assert "'notes'" in await refusal(thread, {"cents": 1, "notes": "a"})
    assert "'notes'" in await refusal(thread, update=[["notes", "a"]])
    assert await thread.run({"cents": 1, "notes": None, "ui": "b"}) is None


async def test_refusal_follows_a_field_through_its_migrations():
    steps = {1: RenameField("a", "b"), 2: [RenameField("b", "cents"), RemoveField("c")]}
    thread = Thread(versioned(plain(), steps))

    assert "Use 'cents'" in await refusal(thread, {"a": 1})
    assert "has removed" in await refusal(thread, {"c": 1})


async def test_field_outside_the_input_schema_is_refused_where_it_would_be_dropped():
    thread = Thread(plain(input_schema=state(cents=int)))
    edit = {"values": {"note": "a"}, "as_node": None}

    assert "input schema" in await refusal(thread, {"cents": 1, "note": "a"})
    assert "input schema" in await refusal(thread, edit=edit | {"as_node": START})
    # LangGraph takes an edit of an empty thread for its input.
    assert "input schema" in await thread.run(edit=edit)
    assert await thread.run({"cents": 1}) is None
    assert await thread.run(edit=edit) is None
    assert await thread.values() == {"cents": 1, "note": "a"}


async def test_edit_of_the_outer_graph_cannot_write_a_subgraphs_own_field():
    thread = Thread(graph_of(State, {"inner": plain(state(cents=int, own=int))}))
    await thread.run({"cents": 1})

    assert "'own'" in await thread.run(edit={"values": {"own": 1}, "as_node": "inner"})


class ByName(BaseModel):
    model_config = ConfigDict(populate_by_name=True)
    discount_cents: int = Field(default=0, alias="discountCents")


class OnlyByAlias(BaseModel):
    discount_cents: int = Field(default=0, alias="discountCents")


async def test_pydantic_alias_which_langgraph_drops_is_refused():
    assert plain(ByName).invoke({"discountCents": 1}) is None
    thread = Thread(plain(ByName))

    assert "Use 'discount_cents'" in await refusal(thread, {"discountCents": 1})
    assert await thread.run({"discount_cents": 1}) is None


async def test_field_that_an_alias_hides_from_the_nodes_is_refused():
    seen = []
    graph = graph_of(OnlyByAlias, {"work": lambda state: seen.append(state.discount_cents)})
    graph.invoke({"discount_cents": 1})
    assert seen == [0]

    thread = Thread(versioned(graph, {}))
    assert "populate_by_name" in await refusal(thread, {"discount_cents": 1})


async def test_send_may_hold_any_key_unless_its_node_says_what_it_takes():
    builder = StateGraph(State).add_node("open", idle).add_node("inner", plain())
    builder.add_node("typed", idle, input_schema=state(item=int)).add_edge(START, "open")
    thread = Thread(versioned(builder, {1: []}))

    assert await thread.run(goto=[Send("open", {"other": 1}), Send("typed", {"item": 1})]) is None
    for node in ("inner", "typed"):
        assert "'other'" in await refusal(thread, goto=[Send(node, {"other": 1})])


async def test_functional_api_refuses_old_names_and_keys_outside_its_declared_input():
    @entrypoint()
    def untyped(given: dict):
        return given

    @entrypoint()
    def typed(given: State):
        return given

    thread = Thread(versioned(untyped, {1: RenameField("amount", "cents")}))
    assert "Use 'cents'" in await refusal(thread, {"amount": 1})
    assert await thread.run({"cents": 1, "other": 1}) is None
    assert "'other'" in await refusal(Thread(versioned(typed, {})), {"other": 1})
    assert await Thread(typed).run({"other": 1}) is None
