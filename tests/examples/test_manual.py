"""The manual's links lead somewhere, its code runs, and it leaves nothing out."""

import ast
import importlib
import json
import re
import subprocess
from decimal import Decimal
from types import SimpleNamespace

import pytest
from django.core.management import get_commands
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore

import consistency
from consistency import EffectError, NotPerformed, idempotent_tools
from consistency.testing import LocalThread
from portal.cli import COMMANDS
from portal.graphs.config import read_config
from tests.support.manual import ROOT, code_in
from tests.support.servers import INTERLOCK
from tests.versions.deploys import Thread, graph_of, state
from tests.versions.test_approvals import approved_by

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
# `up` uses these to run and to recognise its own processes.
INTERNAL = {"prepare", "showcase", "INTERLOCK_STACK_MARK"}


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def links(page):
    for target in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"\]\([^)]*\)", "", prose(page)))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def spelt_in(page):
    """The first word of each piece of inline code."""
    return {re.match(r"\w*", code)[0] for code in re.findall(r"`([^`]+)`", prose(ROOT / page))}


def test_every_link_leads_somewhere():
    broken = [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_index_leads_to_every_page():
    index = ROOT / "docs/README.md"
    listed = {index} | {target for target, _ in links(index)}
    assert set(ROOT.glob("docs/**/*.md")) - listed == set()


def test_settings_in_the_code_and_in_the_reference_are_the_same():
    files = [*ROOT.glob("portal/**/*.py"), *ROOT.glob("consistency/**/*.py")]
    source = "".join(path.read_text() for path in files)
    read = set(re.findall(r'"(INTERLOCK_\w+)"', source)) - INTERNAL
    assert read == {
        name for name in spelt_in("docs/reference/settings.md") if name.startswith("INTERLOCK_")
    }


def test_every_command_is_in_the_help_and_the_reference():
    own = {name for name, app in get_commands().items() if app == "portal"} - INTERNAL
    shown = subprocess.run([*INTERLOCK, "--help"], capture_output=True, text=True, check=True)

    assert own - set(re.findall(r"(?m)^  (\w+)", shown.stdout)) == set()
    assert (
        COMMANDS.keys() - (get_commands().keys() & spelt_in("docs/reference/commands.md")) == set()
    )


def test_every_public_name_is_in_the_reference():
    assert set(consistency.__all__) - spelt_in("docs/reference/python.md") == set()


def test_all_code_parses_and_imports_names_that_exist():
    missing = [
        (page.name, name.name)
        for page in PAGES
        for block in code_in(page)
        for node in ast.walk(ast.parse(block))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("consistency")
        for name in node.names
        if not hasattr(importlib.import_module(node.module), name.name)
    ]
    assert missing == []


def defined_by(code, **names):
    exec(code, names)
    return names


@pytest.mark.usefixtures("database")
async def test_first_agent_waits_for_two_people_and_is_migrated(capsys):
    (example,), (start, migration) = code_in("README.md"), code_in("docs/tutorial/first-agent.md")
    request = ast.literal_eval(re.search(r"input=(\{.*\})", start)[1])
    paid, waiting = (Thread(defined_by(example)["graph"]) for _ in range(2))
    for thread in (paid, waiting):
        await thread.run(request)
    await approved_by(paid, 1)
    assert "Paying" not in capsys.readouterr().out
    await approved_by(paid, 2)
    assert capsys.readouterr().out.count("Paying 500") == 1

    renamed = example.replace("amount", "cents").replace("review", "confirm")
    waiting.deploy(defined_by(renamed + migration)["graph"])
    for _ in range(2):
        await approved_by(waiting, 1, 2)
    assert capsys.readouterr().out.count("Paying 50000") == 1
    assert await waiting.values() == {"invoice": "A-1", "cents": 50000}


def test_refund_in_the_approvals_page_returns_what_was_approved():
    review = defined_by(code_in("docs/how-to/ask-for-approval.md")[0])["review_refund"]
    thread = LocalThread(graph_of(state(amount=Decimal, refund=Decimal), {"review": review}))
    thread.run({"amount": Decimal("5.10")})

    assert thread.resume(True)["refund"] == Decimal("5.10")


@pytest.mark.usefixtures("database")
async def test_chain_in_the_migrations_page_leads_to_version_4():
    thread = Thread(
        graph_of(state(amount=int), {"review": lambda _: None}, interrupt_before=["review"])
    )
    await thread.run({"amount": 5})
    builder = StateGraph(state(cents=int, budget=float, currency=str))
    builder.add_node("confirm", lambda _: None).add_edge(START, "confirm")

    thread.deploy(defined_by(code_in("docs/how-to/migrate-state.md")[0], builder=builder)["graph"])

    assert await thread.values() == {"cents": 500, "budget": 0.0, "currency": "USD"}


def test_every_piece_of_a_config_is_accepted(tmp_path):
    blocks = [json.loads(block) for page in PAGES for block in code_in(page, "json")]
    pieces = [block for block in blocks if block.keys() & {"graphs", "interlock", "store"}]
    assert pieces
    for piece in pieces:
        names = piece.get("interlock", {}).get("graphs", ["any"])
        config = {"graphs": dict.fromkeys(names, "./graph.py:graph")} | piece
        (tmp_path / "langgraph.json").write_text(json.dumps(config))
        read_config(tmp_path / "langgraph.json")


def test_effects_page_charges_under_a_key_and_refunds_only_if_approved():
    keys = []

    async def charge(amount, idempotency_key):
        keys.append(idempotency_key)
        return SimpleNamespace(id="c-1")

    def tool():
        """Stands for any tool."""

    order = state(booking_id=str, reference=str, amount=int, charge_id=str)
    given = {"Booking": order, "Order": order, "payments": SimpleNamespace(charge=charge)}
    given |= dict.fromkeys(["search", "refund", "send_email"], tool)
    given["model"] = GenericFakeChatModel(messages=iter([]))
    names = defined_by(
        "\n".join(code_in("docs/how-to/protect-effects.md")), create_agent=create_agent, **given
    )
    thread = LocalThread(graph_of(order, {name: names[name] for name in ("charge", "refund")}))

    with pytest.raises(EffectError, match="approv"):
        thread.run({"booking_id": "b-1", "reference": "r-1", "amount": 5})
    assert (thread.values["charge_id"], keys) == ("c-1", [thread.effects[0].key])


def effect_under(heading, **names):
    (code,) = code_in("docs/how-to/protect-effects.md", under=heading)
    imported = {name: getattr(consistency, name) for name in consistency.__all__}
    return defined_by(code, **imported, **names)


def test_refused_reservation_in_the_effects_page_is_made_by_a_retry():
    replies = [SimpleNamespace(status_code=status, text="r-1") for status in (429, 200)]
    hotel = SimpleNamespace(reserve=lambda room: replies.pop(0))
    reserve = effect_under("Say when a call did nothing", hotel=hotel)["reserve"]
    thread = LocalThread(graph_of(state(room=str), {"book": lambda _: {"room": reserve("12")}}))

    with pytest.raises(NotPerformed):
        thread.run({})
    assert thread.run() == {"room": "r-1"}


@pytest.mark.parametrize("first_has_arrived", [True, False])
def test_lookup_in_the_effects_page_ships_one_parcel(first_has_arrived):
    parcels, tries = [], []

    def ship(order_id, reference):
        tries.append(reference)
        if first_has_arrived or tries[1:]:
            parcels.append(reference)
        if not tries[1:]:
            raise TimeoutError
        return "p-1"

    carrier = SimpleNamespace(ship=ship, find=lambda key: key in parcels and "p-1")
    protected = effect_under("Ask the provider", carrier=carrier)["ship"]
    graph = graph_of(state(parcel=str), {"send": lambda _: {"parcel": protected("o-1")}})

    assert LocalThread(graph).run({}) == {"parcel": "p-1"}
    assert len(parcels) == 1


def test_agent_in_the_examples_page_asks_before_it_emails():
    sent = []

    def find_hotels():
        """Only reads."""

    def email_guest(to: str):
        """Acts."""
        sent.append(to)

    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            return self

    call = {"name": "email_guest", "args": {"to": "ann"}, "id": "1"}
    model = Model(messages=iter([AIMessage("", tool_calls=[call]), "Sent."]))
    given = [create_agent, idempotent_tools, HumanInTheLoopMiddleware, find_hotels, email_guest]
    names = {each.__name__: each for each in given} | {"model": model}
    thread = LocalThread(eval(code_in("docs/tutorial/examples.md", under="`support`")[0], names))

    thread.run({"messages": ["Write to Ann."]})
    assert sent == []
    thread.resume({"decisions": [{"type": "approve"}]})
    assert sent == ["ann"]


def test_pure_node_in_the_graphs_page_adds_tax():
    order = state(net=int, total=float)
    add_tax = defined_by(*code_in("docs/how-to/serve-graphs.md"), Order=order)["add_tax"]

    assert LocalThread(graph_of(order, {"add_tax": add_tax})).run({"net": 10})["total"] == 12


async def test_node_in_the_store_page_remembers():
    remember, store = (
        defined_by(code_in("docs/how-to/use-the-store.md")[0])["remember"],
        InMemoryStore(),
    )
    await graph_of(state(seat=str), {"remember": remember}, store=store).ainvoke({})

    assert store.get(("users", "ann"), "seat").value == {"side": "window"}
