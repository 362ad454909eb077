"""Records each deployed graph's schema, so that stored state can name the code that wrote it."""

import functools
import hashlib
import json
import uuid
from dataclasses import dataclass
from typing import Self

from consistency.base.connections import postgres
from consistency.base.graph import Json

RECORD = """
INSERT INTO consistency_graphshape (id, graph_id, description, version, generation)
VALUES (%(id)s, %(graph_id)s, %(description)s::jsonb, %(version)s, %(generation)s)
ON CONFLICT DO NOTHING
"""
LOAD = "SELECT id, graph_id, description::text FROM consistency_graphshape WHERE id = %(id)s"


@dataclass(frozen=True)
class GraphSchema:
    id: int
    graph_id: str
    description: Json

    @classmethod
    def of(cls, graph_id: str, description: Json) -> Self:
        text = f"{graph_id}\n{json.dumps(description, sort_keys=True)}"
        digest = hashlib.sha256(text.encode()).digest()
        return cls(int.from_bytes(digest[:8], signed=True), graph_id, description)

    @property
    def version(self) -> int:
        return int(self.description.get("version", 1))

    @functools.cached_property
    def generation(self) -> int:
        """Rises with the graph's version, and with that of any of its subgraphs."""
        return 1 + _migrations_in(self.description)

    @functools.cached_property
    def has_pure_nodes(self) -> bool:
        return _has_pure_nodes(self.description)


_stored: dict[int, GraphSchema] = {}
_recorded: set[tuple[int, uuid.UUID | None]] = set()


async def record_schema(schema: GraphSchema, era: uuid.UUID | None = None) -> None:
    """The row is written once in each `era`, since a failover may have lost it."""
    if (schema.id, era) not in _recorded:
        text = json.dumps(schema.description)
        await postgres.fetch(
            RECORD,
            id=schema.id,
            graph_id=schema.graph_id,
            description=text,
            version=schema.version,
            generation=schema.generation,
        )
        _stored[schema.id] = schema
        postgres.after_commit(lambda: _recorded.add((schema.id, era)))


async def load_schema(shape_id: int) -> GraphSchema:
    if shape_id not in _stored:
        row = await postgres.fetch_one(LOAD, id=shape_id)
        _stored[shape_id] = GraphSchema(row.id, row.graph_id, json.loads(row.description))
    return _stored[shape_id]


def _has_pure_nodes(description: Json) -> bool:
    has_own = any(node.get("is_pure") for node in description["nodes"].values())
    return has_own or any(map(_has_pure_nodes, description["subgraphs"].values()))


def _migrations_in(description: Json) -> int:
    inner = sum(map(_migrations_in, description["subgraphs"].values()))
    return int(description.get("version", 1)) - 1 + inner
