"""What a booking thread remembers. Amounts are whole cents."""

from typing import Annotated, Any, Literal, TypedDict

from langgraph.channels import EphemeralValue
from pydantic import BaseModel, ConfigDict, Field


class Input(TypedDict, total=False):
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


class Booking(TypedDict, total=False):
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
