"""Records the shape of each deployed graph, so that stored state can name what wrote it."""

import hashlib
import json
from typing import Any

from consistency.connections import postgres

RECORD = """
INSERT INTO consistency_graphshape (id, graph_id, description)
VALUES (%(id)s, %(graph_id)s, %(description)s::jsonb) ON CONFLICT DO NOTHING
"""

_recorded: set[int] = set()


async def record_shape(graph_id: str, description: dict[str, Any]) -> int:
    text = json.dumps(description, sort_keys=True)
    shape = int.from_bytes(hashlib.sha256(f"{graph_id}\n{text}".encode()).digest()[:8], signed=True)
    if shape not in _recorded:
        await postgres.fetch(RECORD, id=shape, graph_id=graph_id, description=text)
        _recorded.add(shape)
    return shape
