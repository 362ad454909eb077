"""Finds effects that an earlier version of the graph recorded, and migrates them for replay.

Their records are not rewritten, since other threads and older workers may still use them.
"""

import contextlib
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.graph import Graph
from consistency.effects.earlier_versions import FormerKey, KeyOf
from consistency.effects.intents import is_shortened
from consistency.effects.records import Intent, Slot
from consistency.effects.store import HAS_EXPIRED
from consistency.effects.updates import ERASED_KEY_SHAPE, HOLDS_ERASED_KEY, store_migrated_keys
from consistency.records.graph_schemas import GraphSchema, load_schema
from consistency.schemas.errors import StateTooOld
from consistency.versions.erased_keys import former_fields
from consistency.versions.operations import State
from consistency.versions.route import Route, root_route, route_to_node

BATCH = 500

OLDER_SCHEMAS = """
SELECT id FROM consistency_graphshape WHERE graph_id = %(graph_id)s AND generation < %(generation)s
"""
USED_HERE = """
SELECT use.label, use.digest, use.ordinal, effect.id, effect.shape_id, effect.arguments
FROM consistency_effectuse AS use JOIN consistency_effect AS effect ON effect.id = effect_id
WHERE use.thread_id = %(thread)s AND position = %(position)s
    AND coalesce(effect.ttl > '0', true)
    AND effect.shape_id = ANY(%(older)s::bigint[]) AND effect.status <> 'not_performed'
"""
# Effects whose key has not been migrated to the deployed schema. `{owner}` can name one thread.
UNKEYED = f"""
SELECT id, shape_id, arguments, {HAS_EXPIRED} AS has_expired FROM consistency_effect AS effect
WHERE key_shape_id = ANY(%(older)s::bigint[]) AND client_id = %(client)s AND {{owner}}
    AND business_key IS NOT NULL AND kind = 'node' AND node = ANY(%(paths)s::text[])
    AND %(nodes)s::jsonb ->> shape_id::text = node
LIMIT %(limit)s
"""
UNKEYED_GLOBAL = UNKEYED.format(owner="true")
UNKEYED_OF_THREAD = UNKEYED.format(owner="thread_id = %(thread)s")
BY_MIGRATED_KEY = f"""
SELECT id FROM consistency_effect AS effect
WHERE client_id = %(client)s AND migrated_key = %(key)s AND business_key IS NOT NULL
    AND status <> 'not_performed' AND NOT {HAS_EXPIRED}
ORDER BY id DESC LIMIT 1
"""
WITH_ERASED_KEYS = f"""
SELECT shape FROM unnest(%(older)s::bigint[]) AS shape, LATERAL (
    SELECT FROM consistency_effect AS effect
    WHERE {HOLDS_ERASED_KEY} AND {ERASED_KEY_SHAPE} = shape AND client_id = %(client)s
        AND node = ANY(%(paths)s::text[]) AND NOT {HAS_EXPIRED}
    LIMIT 1
) AS found
"""
BY_ERASED_KEY = f"""
SELECT id FROM consistency_effect AS effect
WHERE client_id = %(client)s AND {HOLDS_ERASED_KEY} AND NOT {HAS_EXPIRED}
    AND (business_key = ANY(%(keys)s::text[]) OR migrated_key = ANY(%(keys)s::text[]))
    AND coalesce(migrated_key, business_key) = ANY(%(keys)s::text[])
"""
ARGUMENTS = "SELECT arguments FROM consistency_effect WHERE id = %(effect)s"


class PostgresEarlierVersions:
    """Implements `EarlierVersions`, where the methods are described."""

    def __init__(self, graph: Graph, schema: GraphSchema, client: int, thread: int) -> None:
        self.graph, self.schema = graph, schema
        self._params = {"client": client, "thread": thread, "shape": schema.id}
        self._older: list[int] | None = None if schema.generation > 1 else []

    async def keyed_slots(self, position: str) -> list[Slot]:
        return [Slot(position, *row[:3]) for row in await self._used_at(position)]

    async def find(
        self, intent: Intent, node_path: str, key_of: KeyOf, *, is_global: bool
    ) -> int | None:
        slot, key = intent.slot, intent.business_key
        if not await self._older_schemas():
            return None
        for row in await self._used_at(slot.position):
            if row.label == slot.label and await self._key(row, node_path, key_of) == key:
                return int(row.id)
        nodes = await self._paths_by_schema(node_path)
        wanted = {"older": self._older, "nodes": json.dumps(nodes), "paths": [*nodes.values()]}
        unkeyed = UNKEYED_GLOBAL if is_global else UNKEYED_OF_THREAD
        while rows := await self._fetch(unkeyed, limit=BATCH, ttl=intent.ttl, **wanted):
            keys = [
                {
                    "id": row.id,
                    "key": None if row.has_expired else await self._key(row, node_path, key_of),
                }
                for row in rows
            ]
            await postgres.until_it_answers(partial(store_migrated_keys, keys, self.schema.id))
        found = await self._fetch(BY_MIGRATED_KEY, key=key, ttl=intent.ttl)
        return int(found[0].id) if found else None

    async def erased_versions(self, intent: Intent, node_path: str, key: State) -> list[FormerKey]:
        if not (paths := await self._paths_by_schema(node_path)):
            return []
        wanted = {"older": [*paths], "paths": [*paths.values()], "ttl": intent.ttl}
        rows = await self._fetch(WITH_ERASED_KEYS, **wanted)
        routes = [self._route_from(await load_schema(row.shape), node_path) for row in rows]
        return [FormerKey(path, former_fields(route, key)) for route, path in routes]

    async def by_keys(self, intent: Intent, keys: list[str]) -> int | None:
        found = await self._fetch(BY_ERASED_KEY, keys=keys, ttl=intent.ttl) if keys else []
        return int(found[0].id) if found else None

    async def former_paths(self, node_path: str) -> set[str]:
        return set((await self._paths_by_schema(node_path)).values()) - {node_path}

    async def is_migrated(self, shape: int | None) -> bool:
        written_by = await load_schema(shape) if shape else self.schema
        # Another graph's versions say nothing about this one's.
        is_same_graph = written_by.graph_id == self.schema.graph_id
        return is_same_graph and written_by.generation != self.schema.generation

    async def migrated_state(self, shape: int | None, node_path: str, arguments: State) -> State:
        if not (shape and await self.is_migrated(shape)):
            return arguments
        large = {name: value for name, value in arguments.items() if is_shortened(value)}
        small = {name: value for name, value in arguments.items() if name not in large}
        return large | self._route_from(await load_schema(shape), node_path)[0].view(small, {})

    async def migrated(self, effect: int, shape: int | None, node_path: str, result: Any) -> Any:
        if not (shape and await self.is_migrated(shape)):
            return result
        (row,) = await self._fetch(ARGUMENTS, effect=effect)
        route = self._route_from(await load_schema(shape), node_path)[0]
        return route.update(result, _state_in(row.arguments) if route.has_function else None)

    async def _key(self, row: Any, node_path: str, key_of: KeyOf) -> str | None:
        route = self._route_from(await load_schema(row.shape_id), node_path)[0]
        return key_of(route.view(_state_in(row.arguments), {}))

    async def _paths_by_schema(self, node_path: str) -> dict[int, str]:
        paths = {}
        for each in await self._older_schemas():
            # Skip versions whose migrations were deleted. `state check` reports what needs them.
            with contextlib.suppress(StateTooOld):
                paths[each] = self._route_from(await load_schema(each), node_path)[1]
        return paths

    def _route_from(self, written_by: GraphSchema, node_path: str) -> tuple[Route, str]:
        route, names = route_to_node(root_route(self.graph, written_by, self.schema), node_path)
        return route, "|".join(names)

    async def _used_at(self, position: str) -> list[Any]:
        older = await self._older_schemas()
        return await self._fetch(USED_HERE, position=position, older=older) if older else []

    async def _older_schemas(self) -> list[int]:
        if self._older is None:
            own = {"graph_id": self.schema.graph_id, "generation": self.schema.generation}
            self._older = [row.id for row in await self._fetch(OLDER_SCHEMAS, **own)]
        return self._older

    async def _fetch(self, statement: str, **params: Any) -> list[Any]:
        return await postgres.until_it_answers(
            lambda: postgres.fetch(statement, **self._params, **params)
        )


def _state_in(arguments: bytes) -> State:
    """The node's state when it ran, without the large fields, of which only a digest is kept."""
    shown: Mapping[str, Any] = payloads.load(arguments)
    return {k: v for k, v in shown.items() if not is_shortened(v)}
