"""A thread's state at one checkpoint: its fields, what its step changed, and who wrote each."""

import contextlib
import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from django.template.defaultfilters import pluralize
from langgraph.types import StateSnapshot

from consistency.connections import postgres
from consistency.threads.rows import thread_by_key
from consistency.threads.state import ThreadState, revision_of, visible_values
from portal.admin.conversation import (
    Conversation,
    conversation_in,
    next_nodes_of,
    with_inner_messages,
)
from portal.admin.picture import Picture, picture_of
from portal.admin.showing import as_json, shortened
from portal.deployment import find_deployment
from portal.masking import Mask

MESSAGES = 20
LONGEST_VALUE = 20_000
MOST_DIFF_LINES = 200
MOST_ITEMS = 30
ABSENT: Any = object()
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
WRITER_NAMES = {"__start__": "the input", "": "a command"}


@dataclass(frozen=True)
class Field:
    name: str
    text: str
    # Stands for a long value until it is opened.
    summary: str
    writers: list[str]
    # "added", "changed", "removed", or nothing.
    change: str
    # Each line with its sign.
    diff: list[tuple[str, str]]

    @property
    def is_long(self) -> bool:
        return len(self.text) > 160 or self.text.count("\n") > 4


@dataclass(frozen=True)
class StateView:
    conversation: Conversation = field(default_factory=Conversation)
    fields: list[Field] = field(default_factory=list)
    picture: Picture | None = None
    # The next nodes of the outermost graph.
    marked: list[str] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    # The fields of the graph's shape.
    declared: dict[str, Any] = field(default_factory=dict)
    checkpoint_id: str = ""
    parent_id: str = ""
    step: int | None = None
    revision: str = ""


async def state_view(
    key: int, mask: Mask, checkpoint_id: str = "", ns: str = "", messages: int = MESSAGES
) -> StateView:
    """At that checkpoint, or as it is now. A graph's own code runs here, and may raise anything."""
    # The revision first: if the state then moves on, an edit is refused, which is the safe way.
    thread, revision = await thread_by_key(key), await revision_of(key)
    deployment = find_deployment(thread.graph_id)
    async with deployment.for_thread(thread) as graph:
        state = deployment.state_of(graph, key, thread.thread_id)
        if checkpoint_id:
            snapshot = await state.at(checkpoint_id, ns)
        else:
            snapshot = await state.current(subgraphs=True)
        shape = deployment.shape_of(graph)
        picture = await picture_of(graph, shape.id)
        values = visible_values(graph, snapshot.values)
        parent_id = (snapshot.parent_config or {}).get("configurable", {}).get("checkpoint_id", "")
        before = await _values_before(state, parent_id, ns)
    now = _by_name(values)
    shown_id = snapshot.config["configurable"].get("checkpoint_id", "")
    rows = await postgres.fetch(WRITERS, thread=key, ns=ns, checkpoint=shown_id, fields=list(now))
    writers = {row.channel: row.nodes for row in rows}
    if not checkpoint_id:
        writers |= _unsaved_writers(snapshot)
    mask.learn([now, before])
    said, next_nodes = with_inner_messages(values, snapshot), next_nodes_of(snapshot)
    return StateView(
        conversation=conversation_in(said, mask, next_nodes, messages),
        fields=[
            _field(name, now, now if before is None else before, writers.get(name, []), mask)
            for name in {**now, **(before or {})}
        ],
        picture=picture,
        marked=[ns.partition(":")[0]] if ns else _outermost(snapshot, next_nodes),
        nodes=[name for name in graph.nodes if name != "__start__"],
        declared=shape.description["fields"],
        checkpoint_id=shown_id,
        parent_id=parent_id,
        step=(snapshot.metadata or {}).get("step"),
        revision=revision,
    )


async def _values_before(state: ThreadState, parent_id: str, ns: str) -> dict[str, Any] | None:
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


def _field(
    name: str, now: dict[str, Any], before: dict[str, Any], writers: list[str], mask: Mask
) -> Field:
    def shown(value: Any) -> str:
        return "" if value is ABSENT else as_json(mask.field(name, value))

    new, old = now.get(name, ABSENT), before.get(name, ABSENT)
    text = shown(new[-MOST_ITEMS:] if type(new) is list else new)
    summary = _count(len(new)) if type(new) is list else shortened(text, 60)
    if type(old) is list and type(new) is list:
        # A long conversation takes too long to be put as JSON whole.
        same = sum(1 for _ in takewhile(bool, map(_is_same, old, new)))
        old, new = old[same : same + MOST_ITEMS], new[same : same + MOST_ITEMS]
    change, diff = "", []
    if old is ABSENT:
        change = "added"
    elif new is ABSENT or not _is_same(old, new):
        change = "removed" if new is ABSENT else "changed"
        diff = _diff(*(_lines(shown(each), each) for each in (old, new)))
    names = [WRITER_NAMES.get(each, each) for each in writers]
    return Field(name, shortened(text, LONGEST_VALUE), summary, names, change, diff)


def _count(items: int) -> str:
    more = f", of which the last {MOST_ITEMS}" if items > MOST_ITEMS else ""
    return f"{items:,} item{pluralize(items)}{more}"


def _is_same(old: Any, new: Any) -> bool:
    """An array has no plain `==`, and NaN is unequal to itself."""
    with contextlib.suppress(Exception):
        if type(old) is type(new) and (old == new) is True:
            return True
    return as_json(old) == as_json(new)


def _lines(text: str, value: Any) -> list[str]:
    """Without a list's own brackets, since it may be only the part that differs."""
    return text.splitlines()[1:-1] if type(value) is list and text[0] == "[" else text.splitlines()


def _diff(old: list[str], new: list[str]) -> list[tuple[str, str]]:
    """`difflib` is quadratic, so it gets only the start of what differs."""
    same = 0
    while same < min(len(old), len(new)) and old[same].rstrip(",") == new[same].rstrip(","):
        same += 1
    old, new = old[same:], new[same:]
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    lines = list(difflib.unified_diff(old[:MOST_DIFF_LINES], new[:MOST_DIFF_LINES], n=1))[3:]
    diff = [(" ", "…") if each[0] == "@" else (each[0], shortened(each[1:], 500)) for each in lines]
    is_cut = max(len(old), len(new)) > MOST_DIFF_LINES
    return [*diff, (" ", "… and more")] if is_cut else diff
