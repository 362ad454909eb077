"""Global effect keys of erased threads. Only their digests remain, which cannot be migrated."""

from consistency.base.connections import postgres
from consistency.effects import updates as effect_updates
from consistency.records.audit import log
from consistency.records.graph_schemas import GraphSchema, record_schema
from consistency.versions.operations import (
    AddField,
    ConvertField,
    MoveClass,
    RemoveField,
    RenameField,
    State,
    WholeState,
)
from consistency.versions.route import Route


def former_fields(route: Route, key: State) -> State | None:
    """Undo the migrations on a call's key fields. None if their values may have changed."""
    for _, operation in reversed(route.operations):
        match operation:
            case RenameField(old, new):
                key = {old if name == new else name: value for name, value in key.items()}
            case ConvertField(name) | AddField(name) if name in key:
                return None
            case MoveClass(old, new) if old.rpartition(".")[2] != new.__name__:
                return None
            # A field that is gone may have been part of the key.
            case RemoveField() | WholeState():
                return None
    return key


async def accept_erased_keys(schema: GraphSchema, effect: str, by: str) -> int:
    """Treat erased keys as valid under `schema`, so that they block only calls with equal keys."""
    await record_schema(schema)
    async with postgres.transaction():
        count = await effect_updates.accept_erased_keys(schema, effect)
        if count:
            subject = f"graph {schema.graph_id}"
            await log.record(by, "effects.erased_accepted", subject, effect=effect, count=count)
    return count
