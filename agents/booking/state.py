"""What a booking thread remembers. Amounts are whole cents."""

from typing import Annotated, Any, Literal, TypedDict

from langgraph.channels import EphemeralValue
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

CURRENCY = StringConstraints(pattern="^[A-Za-z]{3}$", to_upper=True)
TIER = StringConstraints(pattern="(?i)^(none|silver|gold)$", to_lower=True)


class Preferences(TypedDict, total=False):
    """Given with any request, and remembered for the thread's later ones."""

    #: The limit for a request that has no `max_price`.
    budget: int | None
    preferred_currency: str | None
    loyalty_tier: str


class Input(Preferences, total=False):
    """Ephemeral, so that one turn's request cannot leak into the next."""

    city: Annotated[str, EphemeralValue]
    nights: Annotated[int, EphemeralValue]
    guest: Annotated[str, EphemeralValue]
    max_price: Annotated[int, EphemeralValue]


class Request(BaseModel):
    """The rules for a complete input."""

    model_config = ConfigDict(strict=True, str_strip_whitespace=True)

    city: str = Field(min_length=1, max_length=200)
    nights: int = Field(ge=1, le=365)
    guest: str = Field(min_length=1, max_length=200)
    max_price: int | None = Field(default=None, ge=1, description="For the whole stay, in cents")


class Profile(BaseModel):
    """The rules for preferences."""

    model_config = ConfigDict(strict=True, str_strip_whitespace=True)

    budget: int | None = Field(default=None, ge=1)
    preferred_currency: Annotated[str, CURRENCY] | None = None
    loyalty_tier: Annotated[str, TIER] = "none"


class Booking(Preferences, total=False):
    status: Literal[
        "incomplete",
        "searching",
        "no_offer",
        "awaiting_approval",
        "rejected",
        "approved",
        "booked",
        "confirmed",
    ]
    #: The status in a sentence, for a person.
    message: str
    request: dict[str, Any]
    offer: dict[str, Any]
    #: The arguments that the operator approved.
    approved: dict[str, Any]
    booking_id: str | None
    charge_id: str | None
