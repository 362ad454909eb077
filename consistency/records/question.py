"""A question as the worker records it, and the answers that a later run carries back."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NotRequired, Self, TypedDict

from consistency.base import payloads

# What a question or an answer has been through. A conversion is a migration that may change what a
# value means, as from euros to cents.
Crossed = Literal["migration", "conversion"]


class Address(TypedDict):
    """The two names under which a question looks for its answer."""

    # The question's tool call, if any, and its action's name.
    asker: str
    # `asker`, together with what the question asks.
    exact: str
    tool_call: NotRequired[str]
    # The numbers of the task's answers that no question had taken when this one was asked.
    unused: NotRequired[list[int]]


class Place(TypedDict):
    """The task that asked, and how many answers it had been given by then."""

    ns: str
    checkpoint_id: str
    task_id: str
    answered: int
    address: NotRequired[Address]
    # Set by migrations: LangGraph's new id for the question, and whether it is still asked.
    resume_id: NotRequired[str]
    is_withdrawn: NotRequired[bool]
    crossed: NotRequired[Crossed]
    # The state has been edited or corrected since the node asked this, and it has not run again.
    is_before_edit: NotRequired[bool]


class Answer(TypedDict):
    interrupt_id: str
    value: Any
    place: Place
    # The answer refuses something, so the graph may continue only if the node takes the answer.
    is_no: NotRequired[bool]
    # An answer such as "reject" to a plain `interrupt()`. Only the node knows what it means.
    may_be_no: NotRequired[bool]


class GatePass(TypedDict):
    ns: str
    checkpoint_id: str
    task_ids: list[str]
    # Fields to write before the gated nodes run.
    update: dict[str, Any]


@dataclass(kw_only=True)
class Question:
    """An `interrupt()`, which has a `place`, or a static gate, which has a `gate`."""

    interrupt_id: str
    nodes: list[str]
    value: Any
    response_schema: dict[str, Any] | None = None
    place: Place | None = None
    gate: GatePass | None = None

    @property
    def is_gate(self) -> bool:
        return self.gate is not None

    def as_interrupt(self) -> dict[str, Any]:
        schema = {"response_schema": self.response_schema} if self.response_schema else {}
        return {"id": self.interrupt_id, "value": self.value, **schema}

    def asks_the_same(self, other: "Question") -> bool:
        return payloads.are_same(self._without_notes().dump(), other._without_notes().dump())

    def _without_notes(self) -> "Question":
        """Leave out the parts of `place` that differ from one asking to the next."""
        place: Any = self.place and {k: v for k, v in self.place.items() if k != "crossed"}
        if place and (address := place.get("address")):
            place["address"] = {name: address[name] for name in ("asker", "exact")}
        return replace(self, place=place)

    def dump(self) -> bytes:
        return payloads.dump(vars(self))

    @classmethod
    def load(cls, payload: bytes) -> Self:
        """Fields that a newer release stored are left out, so that both can run side by side."""
        stored = payloads.load(payload)
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})
