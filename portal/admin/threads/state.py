"""Reads a thread's state at one checkpoint, with the state before it and who wrote each field."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from django.http import Http404
from langgraph.graph import START
from langgraph.types import StateSnapshot
from pydantic import ValidationError

from consistency.base.connections import postgres
from consistency.base.connections.loops import run_sync
from consistency.base.errors import NotFound
from consistency.base.values.errors import UnstorableValue
from consistency.base.values.jsonform import showable, to_plain
from consistency.models import Thread
from consistency.records.threads.rows import thread_by_key
from consistency.state.thread_state import StoredState, revision_of, visible_values
from portal import reading
from portal.admin.graphs.picture import Picture, picture_of
from portal.admin.threads.conversation import (
    Conversation,
    conversation_in,
    next_nodes_of,
    with_inner_messages,
)
from portal.admin.threads.state_fields import Field, field_of
from portal.deployment import find_deployment
from portal.masking import Mask
from portal.text import shortened

MESSAGES = 20
MOST_CAUSES = 5
LONGEST_CAUSE = 500
# Walks up from a checkpoint until it has met a write of each field.
WRITERS = """
WITH RECURSIVE walk AS (
    SELECT parent_id, fence, source, %(fields)s::text[] AS sought, '{}'::text[] AS found,
        ''::text AS wrote_at, fence AS until, source AS how
    FROM consistency_checkpoint
    WHERE thread_id = %(thread)s AND ns = %(ns)s AND checkpoint_id = %(checkpoint)s
    UNION ALL
    SELECT parent.parent_id, parent.fence, parent.source,
        CASE WHEN wrote.found = '{}' THEN sought
            ELSE ARRAY(SELECT unnest(sought) EXCEPT SELECT unnest(wrote.found)) END,
        wrote.found, walk.parent_id COLLATE "default", walk.fence, walk.source
    FROM walk, LATERAL (
        SELECT parent_id, fence, source FROM consistency_checkpoint
        WHERE thread_id = %(thread)s AND ns = %(ns)s AND checkpoint_id = walk.parent_id OFFSET 0
    ) AS parent, LATERAL (
        SELECT ARRAY(
            SELECT channel FROM consistency_pendingwrite
            WHERE thread_id = %(thread)s AND ns = %(ns)s AND checkpoint_id = walk.parent_id
                AND channel = ANY(sought) AND fence <= walk.fence AND walk.source <> 'fork'
        ) AS found OFFSET 0
    ) AS wrote
    WHERE sought <> '{}'
)
SELECT channel, array_agg(DISTINCT CASE WHEN how = 'update' AND write.fence = until
    THEN 'an edit' ELSE node END) AS nodes
FROM walk, LATERAL (
    SELECT channel, node, fence FROM consistency_pendingwrite
    WHERE thread_id = %(thread)s AND ns = %(ns)s AND checkpoint_id = wrote_at COLLATE "C"
        AND channel = ANY(found) AND fence <= until OFFSET 0
) AS write
WHERE found <> '{}' GROUP BY channel
"""


@dataclass(frozen=True)
class StateView:
    conversation: Conversation = field(default_factory=Conversation)
    fields: list[Field] = field(default_factory=list)
    # Why the graph cannot take this state as it is.
    causes: list[str] = field(default_factory=list)
    picture: Picture | None = None
    # The next nodes of the outermost graph.
    marked: list[str] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    # The fields of the graph's schema.
    declared: dict[str, Any] = field(default_factory=dict)
    checkpoint_id: str = ""
    parent_id: str = ""
    step: int | None = None
    revision: str = ""


def state_or_fault(
    thread: Thread, mask: Mask, checkpoint_id: str = "", ns: str = "", most: int = MESSAGES
) -> StateView:
    """The state at the checkpoint, or else the current state. An error becomes a `fault`."""
    if not thread.graph_id:
        return StateView()
    try:
        return run_sync(_read(thread.id, mask, checkpoint_id, ns, most))
    except postgres.DatabaseDown:
        raise
    except Exception as error:  # A graph's own code runs here, and must not take the page down.
        if isinstance(error, NotFound) and checkpoint_id:
            raise Http404 from error
        return StateView(Conversation(fault=mask.text(str(error)) or type(error).__name__))


async def _read(key: int, mask: Mask, checkpoint_id: str, ns: str, messages: int) -> StateView:
    # Read the revision before the state. If the state changes in between, an edit is refused.
    thread, revision = await thread_by_key(key), await revision_of(key)
    async with reading.state_of(thread) as state:
        if checkpoint_id:
            snapshot = await state.at(checkpoint_id, ns)
        else:
            snapshot = await state.current(subgraphs=True)
        graph, causes = state.graph, _causes(state)
        schema = find_deployment(thread.graph_id).schema_of(graph) if graph else None
        picture = await picture_of(graph, schema.id) if graph and schema else None
        values = visible_values(graph, snapshot.values)
        parent_id = (snapshot.parent_config or {}).get("configurable", {}).get("checkpoint_id", "")
        before = await _values_before(state, parent_id, ns)
    now = _by_name(values)
    shown_id = snapshot.config["configurable"].get("checkpoint_id", "")
    rows = await postgres.fetch(WRITERS, thread=key, ns=ns, checkpoint=shown_id, fields=list(now))
    writers = {row.channel: row.nodes for row in rows}
    if not checkpoint_id:
        writers |= _unsaved_writers(snapshot)
    if mask:
        mask.learn(showable([now, before]))
    shown_values, next_nodes = with_inner_messages(values, snapshot), next_nodes_of(snapshot)
    return StateView(
        conversation=conversation_in(shown_values, mask, next_nodes, messages),
        fields=_fields(now, now if before is None else before, writers, mask),
        causes=[shortened(mask.text(cause), LONGEST_CAUSE) for cause in causes],
        picture=picture,
        marked=[ns.partition(":")[0]] if ns else _outermost(snapshot, next_nodes),
        nodes=[name for name in graph.nodes if name != START] if graph else [],
        declared=schema.description["fields"] if schema else {},
        checkpoint_id=shown_id,
        parent_id=parent_id,
        step=(snapshot.metadata or {}).get("step"),
        revision=revision,
    )


def _causes(state: StoredState) -> list[str]:
    """Why the graph cannot take the state. Pydantic's errors are given without their input."""
    causes = list(state.reader.salvaged)
    if isinstance(fault := state.fault, ValidationError):
        causes += [
            f"{'.'.join(map(str, each['loc'])) or fault.title}: {each['msg']}"
            for each in fault.errors()
        ]
    elif fault:
        causes.append("{error}: {message}".format(**to_plain(fault)))
    return list(dict.fromkeys(causes))[:MOST_CAUSES]


def _fields(
    now: dict[str, Any], before: dict[str, Any], writers: dict[str, list[str]], mask: Mask
) -> list[Field]:
    def shown(now: dict[str, Any], before: dict[str, Any]) -> list[Field]:
        return [field_of(name, now, before, writers.get(name, []), mask) for name in now | before]

    try:
        return shown(now, before)
    except UnstorableValue:
        return shown(showable(now), showable(before))


async def _values_before(state: StoredState, parent_id: str, ns: str) -> dict[str, Any] | None:
    """None if that checkpoint has been pruned, or cannot be read."""
    try:
        snapshot = await state.at(parent_id, ns) if parent_id else None
    except postgres.DatabaseDown:
        raise
    except Exception:
        return None
    return _by_name(visible_values(state.graph, snapshot.values)) if snapshot else {}


def _by_name(values: Any) -> dict[str, Any]:
    if isinstance(values, Mapping):
        return {str(name): value for name, value in values.items()}
    return {} if values is None else {"value": values}


def _outermost(snapshot: StateSnapshot, next_nodes: list[str]) -> list[str]:
    return list(dict.fromkeys(path.partition(" / ")[0] for path in next_nodes or snapshot.next))


def _unsaved_writers(snapshot: StateSnapshot) -> dict[str, list[str]]:
    """Tasks that have finished show in the current state before their checkpoint is stored."""
    writers: dict[str, list[str]] = {}
    for task in snapshot.tasks:
        for name in task.result if isinstance(task.result, dict) else ():
            writers[name] = list(dict.fromkeys([*writers.get(name, ()), task.name]))
    return writers
