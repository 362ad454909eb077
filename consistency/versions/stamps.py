"""A spec's stamp is the schema that its input was meant for, in case a deploy precedes the run.

The web process calls a factory without the run's context. A factory that takes a runtime may
return another graph for the run itself, so its stamp is only a guess.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass

from consistency.records.graph_schemas import GraphSchema
from consistency.records.runs.spec import RunSpec
from consistency.schemas.errors import SchemaDrift
from consistency.versions.input_check import InputCheck
from consistency.versions.operations import MISSING, is_same
from consistency.versions.route import Route

GUESS = "is_guess"


@dataclass(frozen=True)
class Acceptance:
    """How this worker's code would have checked and stamped the run, had it accepted the run."""

    check: InputCheck
    is_factory: bool
    stamp_for: Callable[[RunSpec], Awaitable[GraphSchema | None]]


# Set for each run.
acceptance: ContextVar[Acceptance] = ContextVar("acceptance")


def as_guess(schema: GraphSchema) -> GraphSchema:
    """A guess has an id of its own, so its spec is never migrated along with a thread."""
    return GraphSchema.of(schema.graph_id, schema.description | {GUESS: True})


def is_guess(stamp: GraphSchema) -> bool:
    return GUESS in stamp.description


def refuse_if_ambiguous(spec: RunSpec, migrated: RunSpec, route: Route) -> None:
    """After a deploy, a spec with a guessed stamp may be meant for the old or the new schema."""
    if (route.old["fields"].keys() - route.new["fields"].keys()) & {*spec.supplied_fields}:
        return
    sent, now = _data_in(spec), _data_in(migrated)
    if not all(is_same(value, now.get(place, MISSING)) for place, value in sent.items()):
        raise SchemaDrift(
            "The graph has changed since this run was accepted. Its factory may choose a version "
            "by the run's context, so the input could be meant for either. Send it again."
        )


def _data_in(spec: RunSpec) -> dict[object, object]:
    """The spec's data, with the input split by key: a migration that only adds a key is safe."""
    given = spec.input if isinstance(spec.input, dict) else {}
    sent = [each.arg for each in spec.goto if not isinstance(each, str)]
    edited = spec.edit and spec.edit["values"]
    return {**given, ("others",): [spec.update, sent, edited]}
