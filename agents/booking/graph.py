"""Route, search, approve, book, charge. No model is called."""

import uuid
from typing import Any, Literal

import httpx
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy
from pydantic import ValidationError

from consistency import AddField, Policy, idempotent_call, request_approval, versioned

from . import provider
from .state import Booking, Input, Profile, Request


def route(state: Input) -> Command[Literal["search"]]:
    """Clear what the last turn left, and go on only if the request is complete."""
    fresh: Booking = {
        "request": {},
        "offer": {},
        "approved": {},
        "booking_id": None,
        "charge_id": None,
        "message": "",
    }
    try:
        request, profile = Request.model_validate(state), Profile.model_validate(state)
    except ValidationError as error:
        message = " ".join(f"{each['loc'][0]}: {each['msg']}." for each in error.errors())
        return Command(update={**fresh, "status": "incomplete", "message": message})
    accepted = {"status": "searching", "request": request.model_dump(), **profile.model_dump()}
    return Command(update={**fresh, **accepted}, goto="search")


async def search(state: Booking) -> Command[Literal["approve"]]:
    """Offer the cheapest hotel, in the preferred currency if any is, within the guest's limit."""
    request = Request(**state["request"])
    hotels = await provider.find_hotels(request.city)
    if not hotels:
        return Command(update={"status": "no_offer", "message": f"No hotels in {request.city}."})

    profile = Profile.model_validate(state)
    preferred = [each for each in hotels if each["currency"] == profile.preferred_currency]
    hotel = min(preferred or hotels, key=lambda each: each["nightly_cents"])
    offer = {
        # New in each turn, so that an approval from an earlier turn cannot match this offer.
        "reference": uuid.uuid4().hex[:12],
        "hotel": hotel["name"],
        "city": hotel["city"],
        "nights": request.nights,
        "guest": request.guest,
        "amount_cents": hotel["nightly_cents"] * request.nights,
        "currency": hotel["currency"],
    }
    if profile.loyalty_tier != "none":
        offer["loyalty_tier"] = profile.loyalty_tier
    most = request.max_price or profile.budget
    if most and offer["amount_cents"] > most:
        limit = money(most, offer["currency"])
        message = f"The cheapest stay is over the limit of {limit}: {summary(offer)}."
        return Command(update={"status": "no_offer", "message": message})
    return Command(update={"status": "awaiting_approval", "offer": offer}, goto="approve")


def approve(state: Booking) -> Command[Literal["book"]]:
    """This node runs again when the answer arrives, so it does nothing but ask."""
    offer = state["offer"]
    decision = request_approval(
        "book_hotel", offer, description=f"Book {summary(offer)}.", policy=Policy()
    )
    if not decision.approved:
        return Command(update={"status": "rejected", "message": decision.comment})
    # Ignore an edited reference, which could be that of a stay already paid for. The arguments then
    # differ from the approved ones, so `reserve` refuses.
    approved = decision.args | {"reference": offer["reference"]}
    return Command(update={"status": "approved", "approved": approved}, goto="book")


# Each effect checks its arguments against an operator's approval, however the graph came to it.
# The provider drops repeats of a key, so a call whose reply is lost can simply be sent again.
@idempotent_call(name="book", approval="book_hotel", on_unknown="retry")
async def reserve(**stay: Any) -> str:
    return await provider.create("/bookings", stay)


@idempotent_call(
    name="charge",
    key_fields=["reference", "amount_cents", "currency"],
    approval="book_hotel",
    on_unknown="retry",
)
async def pay(reference: str, amount_cents: int, currency: str, booking_id: str | None) -> str:
    payment = {"booking_id": booking_id, "amount_cents": amount_cents, "currency": currency}
    return await provider.create("/charges", payment | {"reference": reference})


async def book(state: Booking) -> Booking:
    return {"status": "booked", "booking_id": await reserve(**state["approved"])}


async def charge(state: Booking) -> Booking:
    approved = state["approved"]
    charge_id = await pay(
        approved["reference"], approved["amount_cents"], approved["currency"], state["booking_id"]
    )
    return {
        "status": "confirmed",
        "charge_id": charge_id,
        "message": f"Booked {summary(approved)}.",
    }


def summary(stay: dict[str, Any]) -> str:
    nights = "1 night" if stay["nights"] == 1 else f"{stay['nights']} nights"
    total = money(stay["amount_cents"], stay["currency"])
    return f"{nights} at {stay['hotel']}, {stay['city']}, for {stay['guest']}, {total} in total"


def money(cents: int, currency: str) -> str:
    return f"{cents // 100:,}.{cents % 100:02} {currency}"


builder = StateGraph(Booking, input_schema=Input)
builder.add_node(route)
builder.add_node(search, retry_policy=RetryPolicy(retry_on=httpx.TransportError))
builder.add_node(approve)
builder.add_node(book)
builder.add_node(charge)
builder.add_edge(START, "route")
builder.add_edge("book", "charge")
graph = versioned(
    builder.compile(name="booking"),
    migrations={
        1: AddField("budget", None),
        2: AddField("preferred_currency", None),
        3: AddField("loyalty_tier", "none"),
    },
)
