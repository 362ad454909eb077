"""An order's stamp: the shape that its input was meant for, in case a deploy overtakes it.

The web process makes a factory's graph as it does for reading, without the run's context. A factory
that takes a runtime may make another graph for the run itself, so its stamp is only a guess.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass

from consistency.checkpoints.shapes import Shape
from consistency.runs.order import Order
from consistency.versions.errors import SchemaDrift
from consistency.versions.input_check import InputCheck
from consistency.versions.operations import MISSING, is_same
from consistency.versions.route import Route

GUESS = "is_guess"


@dataclass(frozen=True)
class Acceptance:
    """How this worker's own code would have accepted the run."""

    check: InputCheck
    is_factory: bool
    stamp_for: Callable[[Order], Awaitable[Shape | None]]


# Set for each run.
acceptance: ContextVar[Acceptance] = ContextVar("acceptance")


def as_guess(shape: Shape) -> Shape:
    """It has an id of its own, so its order is never migrated along with a thread."""
    return Shape.of(shape.graph_id, shape.description | {GUESS: True})


def is_guess(stamp: Shape) -> bool:
    return GUESS in stamp.description


def refuse_if_ambiguous(order: Order, migrated: Order, route: Route) -> None:
    """For a guess that a deploy has overtaken: the order may be in the new shape already."""
    if (route.old["fields"].keys() - route.new["fields"].keys()) & {*order.supplied_fields}:
        return
    sent, now = _data_in(order), _data_in(migrated)
    if not all(is_same(value, now.get(place, MISSING)) for place, value in sent.items()):
        raise SchemaDrift(
            "The graph has changed since this run was accepted. Its factory may choose a version "
            "by the run's context, so the input could be meant for either. Send it again."
        )


def _data_in(order: Order) -> dict[object, object]:
    """The input key by key, since a migration may add a field and leave the others alone."""
    given = order.input if isinstance(order.input, dict) else {}
    sent = [each.arg for each in order.goto if not isinstance(each, str)]
    edited = order.edit and order.edit["values"]
    return {**given, ("others",): [order.update, sent, edited]}
