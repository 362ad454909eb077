"""The bundled agent and its sandbox provider, which runs as a real process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from langgraph.types import Command

from consistency.effects.errors import EffectError
from consistency.testing import LocalThread
from portal.graphs.catalog import BUNDLED_CONFIG, load_catalog

LISBON = {"city": "Lisbon", "nights": 2, "guest": "Demo guest"}
STAY = {"hotel": "Sandbox Riverside", "nights": 2, "guest": "Demo guest"}


@pytest.fixture
async def run(sandbox):
    """Send the booking graph an input or an answer, always on one thread."""
    async with load_catalog(BUNDLED_CONFIG).graphs["booking"].open({}, for_run=True) as graph:
        thread = LocalThread(graph)

        def send(value):
            if isinstance(value, Command) and value.resume:
                return asyncio.to_thread(thread.resume, value.resume)
            return asyncio.to_thread(thread.run, value)

        yield send


# The agent


async def test_nothing_is_booked_until_approved(run, sandbox):
    [question] = (await run(LISBON))["__interrupt__"]
    assert question.value["action"] == "book_hotel"
    assert question.value["description"] == (
        "Book 2 nights at Sandbox Riverside, Lisbon, for Demo guest, 178.00 EUR in total."
    )
    assert sandbox.outcomes() == []

    state = await run(Command(resume={"approved": True}))
    [booking], [charge] = sandbox.get("/bookings"), sandbox.get("/charges")
    assert state["status"] == "confirmed"
    assert (state["booking_id"], state["charge_id"]) == (booking["id"], charge["id"])
    assert (charge["booking_id"], charge["amount_cents"]) == (booking["id"], 17800)


async def test_the_approved_arguments_are_used_and_not_the_offer(run, sandbox):
    [question] = (await run(LISBON))["__interrupt__"]
    edited = {**question.value["args"], "nights": 1, "amount_cents": 5000}
    await run(Command(resume={"approved": True, "args": edited}))
    assert sandbox.get("/calls")[0]["body"] == edited
    assert sandbox.get("/charges")[0]["amount_cents"] == 5000


@pytest.mark.parametrize("node", ["book", "charge"])
async def test_jumping_past_the_question_sends_nothing(run, sandbox, node):
    await run(LISBON)
    # The same stay as the one that was approved in the turn before.
    await run(Command(resume={"approved": True}))
    offer = (await run(LISBON))["offer"]

    with pytest.raises(EffectError, match="this turn has none"):
        await run(Command(update={"approved": offer}, goto=node))
    assert sandbox.outcomes() == [("/bookings", "acted"), ("/charges", "acted")]


async def test_an_edited_reference_sends_nothing(run, sandbox):
    offer = (await run(LISBON))["offer"]

    with pytest.raises(EffectError, match="differs in reference"):
        await run(Command(resume={"approved": True, "args": offer | {"reference": "other"}}))
    assert sandbox.outcomes() == []


async def test_a_rejection_writes_nothing(run, sandbox):
    await run(LISBON)
    state = await run(Command(resume={"approved": False, "comment": "Too dear"}))
    assert (state["status"], state["message"]) == ("rejected", "Too dear")
    assert sandbox.outcomes() == []


@pytest.mark.parametrize(
    ("given", "status", "message"),
    [
        ({"city": "Lisbon", "nights": 2}, "incomplete", "guest: Field required"),
        ({}, "incomplete", "city: Field required"),
        ({**LISBON, "nights": -1}, "incomplete", "nights: Input should be greater"),
        ({**LISBON, "city": "Atlantis"}, "no_offer", "No hotels in Atlantis"),
        ({**LISBON, "max_price": 17799}, "no_offer", "over the limit of 177.99 EUR"),
    ],
)
async def test_a_request_that_cannot_be_met_says_why(run, given, status, message):
    state = await run(given)
    assert state["status"] == status
    assert message in state["message"]
    assert "__interrupt__" not in state


async def test_each_turn_starts_clean_and_makes_its_own_booking(run, sandbox):
    assert (await run({**LISBON, "max_price": 1}))["status"] == "no_offer"
    for _ in range(2):
        assert (await run(LISBON))["booking_id"] is None
        await run(Command(resume={"approved": True}))
    assert sandbox.outcomes() == [("/bookings", "acted"), ("/charges", "acted")] * 2
    state = await run({"city": "Paris"})
    assert (state["status"], state["charge_id"]) == ("incomplete", None)


async def test_preferences_are_remembered_for_later_turns(run):
    given = {"budget": 100, "preferred_currency": " eur", "loyalty_tier": "Gold"}
    assert "over the limit of 1.00 EUR" in (await run(LISBON | given))["message"]
    assert (await run(LISBON))["status"] == "no_offer"
    state = await run(LISBON | {"max_price": 20000})
    assert (state["offer"]["loyalty_tier"], state["preferred_currency"]) == ("gold", "EUR")


async def test_lost_replies_leave_one_booking_and_one_charge(run, sandbox):
    sandbox.post("/faults", {"lose_replies": 1})
    await run(LISBON)
    assert (await run(Command(resume={"approved": True})))["status"] == "confirmed"
    assert sandbox.outcomes() == [
        ("/bookings", "acted"),
        ("/bookings", "repeat"),
        ("/charges", "acted"),
        ("/charges", "repeat"),
    ]


# The sandbox


def test_sandbox_remembers_keys_across_a_kill(sandbox):
    original = sandbox.post("/bookings", STAY, "key").json()
    sandbox.post("/bookings", STAY, "other")
    sandbox.kill()
    sandbox.start()
    assert sandbox.post("/bookings", dict(reversed(STAY.items())), "key").json() == original
    assert sandbox.post("/bookings", {**STAY, "nights": 3}, "key").status_code == 422
    assert sandbox.get("/bookings", idempotency_key="key") == [original]


async def test_sandbox_acts_once_for_hundreds_of_concurrent_repeats(sandbox):
    sandbox.post("/faults", {"delay": 0.5})
    async with httpx.AsyncClient(
        trust_env=False, timeout=60, limits=httpx.Limits(), headers={"Idempotency-Key": "key"}
    ) as client:
        calls = [client.post(f"{sandbox.url}/bookings", json=STAY) for _ in range(300)]
        replies = await asyncio.gather(*calls)
    assert {reply.json()["id"] for reply in replies} == {"booking-1"}
    assert sandbox.outcomes() == [("/bookings", "acted")] + [("/bookings", "repeat")] * 299


def test_sandbox_acts_before_it_delays(sandbox):
    sandbox.post("/faults", {"path": "/bookings", "delay": 60})
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(sandbox.post, "/bookings", STAY)
        while not sandbox.get("/bookings"):
            assert not reply.done()
        sandbox.process.kill()
        assert isinstance(reply.exception(), httpx.TransportError)


def test_sandbox_can_stop_honouring_keys(sandbox):
    sandbox.post("/faults", {"honour_keys": False})
    sandbox.post("/bookings", STAY, "key")
    sandbox.post("/bookings", STAY, "key")
    assert len(sandbox.get("/bookings", idempotency_key="key")) == 2


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/bookings", []),
        ("/charges", {"booking_id": "booking-1", "amount_cents": 1.5, "currency": "EUR"}),
        ("/faults", {"loose_replies": 1}),
        ("/faults", {"path": "/hotels", "delay": 1}),
    ],
)
def test_sandbox_refuses_a_bad_request(sandbox, path, body):
    assert sandbox.post(path, body).status_code == 422
    assert sandbox.get("/bookings") == sandbox.get("/charges") == []


def test_sandbox_repeats_an_error_for_its_key(sandbox):
    message = {"to": "ann", "text": "Hello"}
    sandbox.post("/faults", {"path": "/chat", "refuse": 1})

    statuses = [sandbox.post("/chat", message, key).status_code for key in "aab"]

    assert statuses == [503, 503, 201]
