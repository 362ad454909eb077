"""The bundled examples, run against the sandbox provider with the scripted model."""

import sys

import pytest
from langgraph.types import Command

from consistency import NotPerformed, OutcomeUnknown
from consistency.effects.errors import EffectError
from consistency.testing import LocalThread, check_crashes
from portal.graphs.catalog import BUNDLED_CONFIG, load_catalog
from portal.review.audit import audit
from tests.versions.deploys import Thread

DOCUMENT = {"title": "Hours", "text": " We open at nine. ", "recipient": "guest@example.com"}
BRIEF = {"topic": "A late checkout", "recipient": "guest@example.com"}
CHARGE = {"booking_id": "booking-1", "amount_cents": 500, "currency": "EUR"}


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.delenv("AGENT_MODEL", raising=False)
    return load_catalog(BUNDLED_CONFIG).graphs


@pytest.fixture
def version_1(examples):
    return load_catalog(BUNDLED_CONFIG.with_name("version_1.json")).graphs["documents"]


async def test_every_example_is_clean_under_the_audit(examples, version_1):
    for example in [*examples.values(), version_1]:
        report = await audit(example)
        assert (report.error, report.findings, report.silenced) == (None, [], [])
        assert {"effect", "tools"} & {node.kind for node in report.nodes}


def test_one_setting_names_the_model(examples, monkeypatch):
    monkeypatch.setenv("AGENT_MODEL", "anthropic:some-model")
    with pytest.raises(ImportError, match=r"langchain.anthropic"):
        sys.modules["_project.model"].chat_model(script=None)


def test_refund_asks_two_people_and_never_exceeds_the_charge(examples, sandbox):
    request = {"charge_id": sandbox.post("/charges", CHARGE).json()["id"]}
    first, second, third = (LocalThread(examples["refund"].source) for _ in range(3))
    [question] = first.run(request)["__interrupt__"]
    second.run(request)
    assert question.value["policy"]["approvals"] == 2

    part = question.value["args"] | {"amount_cents": 200}
    assert first.resume({"approved": True, "args": part})["status"] == "refunded"
    with pytest.raises(NotPerformed, match="not left"):
        second.resume(True)
    assert third.run(request)["refund"]["amount_cents"] == 300
    assert third.resume(False)["status"] == "rejected"
    assert third.run({"charge_id": "none"})["status"] == "nothing_to_refund"
    assert [each["amount_cents"] for each in sandbox.get("/refunds")] == [200]


@pytest.mark.parametrize(("channel", "path"), [("email", "/emails"), ("chat", "/chat")])
def test_document_is_delivered_once_however_often_it_is_sent(examples, sandbox, channel, path):
    thread = LocalThread(examples["documents"].source)
    for _ in range(2):
        assert thread.run(DOCUMENT | {"output_channel": channel})["status"] == "delivered"

    assert [each["text"] for each in sandbox.get(path)] == ["[Scripted model] We open at nine."]


def test_no_crash_delivers_a_document_twice(examples, sandbox):
    sandbox.post("/faults", {"honour_keys": False})
    before = []
    check_crashes(
        examples["documents"].source,
        DOCUMENT,
        reset=lambda: before.append(len(sandbox.get("/emails"))),
        observe=lambda: len(sandbox.get("/emails")) - before[-1],
        ignore=["delivery_id"],
    ).assert_clean()


def test_lost_reply_waits_for_an_operator(examples, sandbox):
    sandbox.post("/faults", {"lose_replies": 1})
    with pytest.raises(OutcomeUnknown):
        LocalThread(examples["documents"].source).run(DOCUMENT)
    assert sandbox.outcomes() == [("/emails", "acted")]


async def test_document_run_restarts_by_itself(examples, sandbox, database, monkeypatch):
    example = examples["documents"]
    thread = Thread(example.source, retry=example.options.retry.model_dump())
    sandbox.kill()
    await thread.send(DOCUMENT)
    await thread.work()
    assert (await thread.values())["status"] == "summarised"

    sandbox.start()
    monkeypatch.setenv("SANDBOX_URL", sandbox.url)
    while thread.row.status == "busy":  # Until the pause before the second try is over.
        await thread.work()
    assert (await thread.values())["status"] == "delivered"
    assert sandbox.outcomes() == [("/emails", "acted")]


async def test_version_1_threads_carry_on_under_version_2(examples, version_1, sandbox, database):
    delivered, failed = Thread(version_1.source), Thread(version_1.source)
    assert await delivered.run(DOCUMENT) is None
    sandbox.post("/faults", {"path": "/emails", "refuse": 1})
    assert "NotPerformed" in await failed.run(DOCUMENT)

    for thread in (delivered, failed):
        thread.deploy(examples["documents"].source)
    assert await failed.retry() is None
    assert await delivered.run(DOCUMENT) is None

    for thread in (delivered, failed):
        values = await thread.values()
        assert (values["status"], values["output_channel"]) == ("delivered", "email")
    assert len(sandbox.get("/emails")) == 2


def test_team_revises_and_sends_what_was_approved(examples, sandbox):
    thread = LocalThread(examples["writing"].source)
    for turn in range(2):
        state = thread.run(BRIEF | {"human_approved": True})
        assert [len(state[name]) for name in ("notes", "drafts", "critiques")] == [3, 2, 2]
        assert len(sandbox.get("/emails")) == turn

        assert thread.pass_gate()["pending_action"] is None
        assert sandbox.get("/emails")[turn]["text"] == state["pending_action"]["text"]


def test_team_stops_at_the_cap_and_the_flag_alone_sends_nothing(examples, sandbox, monkeypatch):
    module = sys.modules["_project.writing.graph"]
    draft = module.scripts.researcher  # It never asks for a reply, so the critic never accepts.
    monkeypatch.setattr(module.writer, "script", draft)
    thread = LocalThread(examples["writing"].source)
    state = thread.run(BRIEF)
    assert (len(state["drafts"]), state["verdict"]) == (3, "revise")

    with pytest.raises(EffectError):
        thread.run(Command(update={"human_approved": True}))
    assert sandbox.get("/calls") == []


@pytest.mark.parametrize(("decision", "emails"), [("approve", 1), ("reject", 0)])
def test_stock_agent_emails_only_once_approved(examples, sandbox, decision, emails):
    thread = LocalThread(examples["support"].source.function())
    assert "__interrupt__" in thread.run({"messages": "Write to guest@example.com."})
    assert sandbox.get("/emails") == []

    state = thread.resume({"decisions": [{"type": decision}]})
    assert state["messages"][-1].text.startswith("[Scripted model]")
    assert len(sandbox.get("/emails")) == emails
