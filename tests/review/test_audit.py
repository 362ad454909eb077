"""Each rule fires on a mistake, and stays quiet on the sound code that most resembles it."""

import asyncio
import contextlib
import functools
import json
import linecache
import operator
import smtplib
import sqlite3
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import httpx
import pytest
from django.template.loader import render_to_string
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.tools import tool
from langgraph.errors import GraphBubbleUp, InvalidUpdateError
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.types import Command, Overwrite, Send, interrupt

from consistency import idempotent_call, idempotent_node, idempotent_tools, llm_node, pure_node
from consistency.base.values.trust import trust
from portal.review.audit import audit_graph
from tests.support.manual import code_in

trust(folders=[Path(__file__).parent])

URL = "unused"  # The audit runs no node.
client = httpx.Client()
model = GenericFakeChatModel(messages=iter([]))


class State(TypedDict, total=False):
    total: int
    log: Annotated[list, operator.add]
    tags: Annotated[list, lambda old, new: old + [each for each in new if each not in old]]
    messages: Annotated[list, add_messages]


def alone(node):
    return StateGraph(State).add_node("n", node).add_edge(START, "n").compile()


def rules(graph):
    return [each.rule for each in audit_graph(graph).problems]


def cases(*expected):
    """Each function of the class is a node that breaks exactly these rules."""

    def collect(kind):
        for name, node in vars(kind).items():
            if not name.startswith("__"):
                NODES.append(pytest.param(node, list(expected), id=name))

    return collect


NODES = []


def post_with(session):
    session.post(URL)


def ask():
    return interrupt("Go on?")


@idempotent_call
def protected():
    client.post(URL)


@tool
def refund(cents: int) -> str:
    """Refund."""
    return client.post(URL).text


TOOLS = {"refund": refund}


class Mailer:
    def __init__(self):
        self.http = httpx.Client()

    def __call__(self, state):
        self.deliver()

    def deliver(self):
        self.http.put(URL)


@cases("unprotected-effect")
class Unprotected:
    def module_client(state):
        client.post(URL)

    async def local_client(state):
        async with httpx.AsyncClient() as http:
            await http.request("DELETE", URL)

    def through_helper(state):
        post_with(client)

    async def on_a_thread(state):
        await asyncio.to_thread(client.post, URL)

    def mail(state):
        with smtplib.SMTP(URL) as server:
            server.send_message(state)

    def sql(state):
        sqlite3.connect(URL).cursor().execute("INSERT INTO t VALUES (1)")

    def standard_library(state):
        request = urllib.request.Request(URL, data=b"")
        urllib.request.urlopen(request)

    def imported_inside(state):
        import requests as web

        web.post(URL)

    def tool_by_name(state):
        TOOLS[state["messages"][-1].name].invoke({})

    def after_the_question(state):
        if ask():
            client.post(URL)

    def on_a_path_that_never_asks(state):
        if state["total"] < 5:
            client.post(URL)
            return
        ask()

    @llm_node
    def cached_is_not_protected(state):
        client.post(URL)

    callable_object = Mailer()
    partial = functools.partial(lambda state, http: http.post(URL), http=client)

    def object_made_inside(state):
        Mailer().deliver()


@cases("effect-before-interrupt")
class Early:
    def directly(state):
        client.post(URL)
        interrupt("Go on?")

    def in_helpers(state):
        post_with(client)
        ask()

    def in_the_round_before(state):
        for _ in state["log"]:
            ask()
            client.post(URL)


@cases("impure-node")
class Impure:
    @pure_node
    def reads(state):
        client.get(URL)

    @pure_node
    def calls_a_model(state):
        model.bind(stop=["."]).invoke("Hello")

    @pure_node
    def has_an_effect(state):
        protected()


@cases("swallowed-interrupt")
class Swallowing:
    def broad(state):
        try:
            ask()
        except Exception:
            return {"total": 0}

    def suppressed(state):
        with contextlib.suppress(Exception):
            ask()


@cases("unknown-key")
class Misspelt:
    def literal(state):
        return {"totl": 1}

    def built_up(state):
        update = {"total": 1}
        update["extra"] = 2
        return update

    def command(state):
        return Command(update=State(totl=1))


@cases("doubled-field")
class Doubling:
    def concatenated(state):
        return {"log": [*state["log"], "new"]}

    def appended(state):
        log = state.get("log", [])
        log.append("new")
        return {"log": log}

    def whole_state(state):
        state["total"] = 1
        return state

    def spread(state):
        return {**state, "total": 1}


@cases()
class Sound:
    @idempotent_node
    def declared(state):
        post_with(client)

    def protected_before_question(state):
        protected()
        ask()

    def only_reads(state):
        client.get(URL)
        sqlite3.connect(URL).execute("SELECT last_update FROM t")

    def recursive(state):
        def walk(n):
            return walk(n - 1) or walk(n - 2) or walk(n - 3) or walk(n - 4) or walk(n - 5)

        return walk(9)

    def lookalike_methods(state):
        state["log"].insert(0, state.get("post"))

    def lets_the_interrupt_by(state):
        try:
            ask()
        except GraphBubbleUp:
            raise
        except Exception:
            return

    def raises_again(state):
        try:
            ask()
        except Exception:
            print("failed")
            raise

    def reducers_that_drop_repeats(state):
        return {"messages": state["messages"] + ["new"], "tags": state["tags"]}

    def overwrites(state):
        return {"log": Overwrite(state["log"])}

    def spread_with_the_field_replaced(state):
        return {**state, "log": ["new"]}

    def for_the_parent(state):
        return Command(update={"theirs": 1}, graph=Command.PARENT)

    def silenced(state):
        client.post(URL)  # audit: ignore[unprotected-effect] It is a search.


@pytest.mark.parametrize(("node", "expected"), NODES)
def test_node(node, expected):
    assert rules(alone(node)) == expected


def test_finding_names_the_line_and_a_silencer_covers_only_its_rule():
    def node(state):
        # audit: ignore[unknown-key]
        client.post(URL)

    [finding] = audit_graph(alone(node)).problems
    assert linecache.getline(finding.place.file, finding.place.line).strip() == "client.post(URL)"


def test_comment_in_the_manual_silences_its_line(tmp_path):
    (line,) = code_in("docs/how-to/audit-graphs.md")
    trust(folders=[tmp_path])

    def rules_of(name, body):
        (path := tmp_path / f"{name}.py").write_text(f"def node(query):\n    {body}")
        names = {"httpx": httpx, "SEARCH_URL": URL}
        exec(compile(path.read_text(), path, "exec"), names)
        return rules(alone(names["node"]))

    assert rules_of("bare", line.partition("#")[0]) == ["unprotected-effect"]
    assert rules_of("silenced", line) == []


def test_what_cannot_be_followed_is_said():
    def node(state, config):
        config["configurable"]["mailer"].send()
        return json.loads(state["log"][0])

    report = audit_graph(alone(node))
    assert [each.reason for each in report.gaps] == [
        "What config['configurable']['mailer'].send() does is not known.",
        "The keys of this result are not known.",
    ]
    assert [(each.rule, each.severity) for each in report.findings] == [("unclassified", "info")]


def by_wording(state):
    text = state["messages"][-1].content.lower()
    return "n" if "again" in text else END


@pytest.mark.parametrize(
    ("router", "expected"),
    [
        (by_wording, ["routing-on-text"]),
        (lambda state: "n" if client.get(URL).is_success else END, ["routing-io"]),
        (lambda state: "n" if model.invoke("Again?") else END, ["routing-io"]),
        (lambda state: "n" if state["messages"][-1].tool_calls else END, []),
        (lambda state: "n" if state["messages"][-1].content == "" else END, []),
    ],
)
def test_router(router, expected):
    builder = StateGraph(State).add_node("n", lambda state: None)
    assert rules(builder.add_conditional_edges(START, router).compile()) == expected


def jump(state) -> Command[Literal["a"]]:
    return Command(goto="a")


@pytest.mark.parametrize(
    ("edges", "clashes"),
    [
        ([(START, "a"), (START, "b")], True),
        ([(START, "a"), ("a", "b")], False),
        ([(START, "x"), (START, "y"), ("x", "a"), ("y", "b")], True),
        ([(START, "a"), (START, "y"), ("y", "b")], False),
        ([(START, "x"), (START, "y"), ("x", "a"), ("y", "a")], False),
        ([(START, "x"), (START, "y"), ("y", "b"), (["x", "b"], "a")], False),
        ([(START, lambda state: "a" if state else "b")], False),
        ([(START, lambda state: ["a", "b"])], True),
        ([(START, lambda state: [Send("a", {}) for _ in range(2)])], True),
        ([(START, lambda state: [Send("a", {})])], False),
        ([(START, "jump"), ("jump", "b")], True),
    ],
)
def test_parallel_write_is_reported_exactly_when_the_run_fails(edges, clashes):
    builder = StateGraph(State).add_node(jump)
    for name in "ab":
        builder.add_node(name, lambda state: {"total": 1, "log": ["new"]})
    for name in "xy":
        builder.add_node(name, lambda state: None)
    for start, end in edges:
        (builder.add_conditional_edges if callable(end) else builder.add_edge)(start, end)
    graph = builder.compile()

    assert rules(graph) == ["parallel-write"] * clashes
    with pytest.raises(InvalidUpdateError) if clashes else contextlib.nullcontext():
        graph.invoke({})


def test_subgraph_is_audited_and_doubles_a_shared_field():
    graph = alone(alone(lambda state: {"totl": 1}))

    found = {(each.node, each.rule) for each in audit_graph(graph).problems}
    assert found == {("n/n", "unknown-key"), ("n", "doubled-field")}
    assert graph.invoke({"log": ["once"]})["log"] == ["once", "once"]


def test_subgraph_that_a_function_invokes_is_audited_under_its_protection():
    inner = alone(lambda state: {"totl": client.post(URL)})

    assert rules(alone(idempotent_node(lambda state: inner.invoke({})))) == ["unknown-key"]
    assert sorted(rules(alone(lambda state: inner.invoke({})))) == [
        "unknown-key",
        "unprotected-effect",
    ]


def test_stock_agent_is_clean_once_its_tools_are_protected():
    middleware = [HumanInTheLoopMiddleware({"refund": True})]
    assert rules(create_agent(model, [refund], middleware=middleware)) == ["unprotected-effect"]

    report = audit_graph(create_agent(model, idempotent_tools([refund]), middleware=middleware))
    assert report.findings == []
    assert [each.kind for each in report.nodes] == ["model", "tools", "approval"]


def test_task_of_a_functional_graph_is_not_repeated_by_a_question():
    @task
    def send():
        client.post(URL)

    @entrypoint()
    def flow(given):
        send().result()
        ask()

    assert rules(flow) == ["unprotected-effect"]


def test_page_shows_a_finding_as_text():
    report = audit_graph(alone(lambda state: {"<b>": 1}))
    page = render_to_string("portal/parts/graph_audit.html", {"report": report})

    assert "1 problem<" in page
    assert "&lt;b&gt;" in page
    assert str(report.problems[0].place) in page


PROJECT = """
from typing import TypedDict
from langgraph.graph import START, StateGraph
print("Loading")
class State(TypedDict):
    total: int
def add(state):
    return {"totl": 1}
graph = StateGraph(State).add_node(add).add_edge(START, "add")
def needs_config(config):
    return config["configurable"]["tenant"]
"""


@pytest.mark.parametrize(("attribute", "status"), [("graph", 1), ("needs_config", 2)])
def test_command_needs_no_servers_and_fails_ci(tmp_path, attribute, status):
    (tmp_path / "mine.py").write_text(PROJECT)
    (tmp_path / "langgraph.json").write_text(json.dumps({"graphs": {"g": f"mine.py:{attribute}"}}))
    command = [Path(sys.executable).with_name("interlock"), "audit", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True)

    assert done.returncode == status, done.stderr
    [graph] = json.loads(done.stdout)["graphs"]
    if status == 2:
        assert "KeyError" in graph["error"]
    else:
        first = graph["findings"][0]
        assert (first["file"], first["line"]) == (str(tmp_path / "mine.py"), 8)
        assert "Did you mean 'total'?" in first["reason"]
