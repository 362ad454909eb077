"""Keeping the fields that a graph lists in `secret_fields` from operators' eyes."""

import contextlib
import json
import re
from collections.abc import AsyncIterator, Container, Iterable, Iterator
from typing import Any

from consistency import payloads
from consistency.approvals.kind import LONGEST_NAME
from consistency.checkpoints import steps
from consistency.checkpoints.sharing import Digest, Pieces, join, unpack_each
from consistency.checkpoints.steps import Step
from consistency.connections import postgres
from consistency.runs.rows import run_by_key
from consistency.values.classes import SECRETS
from consistency.values.codec import decode
from consistency.values.errors import UnreadableValue, UnstorableValue
from consistency.values.jsonform import to_plain
from consistency.values.layout import layout_of
from portal.deployment import deployments

MASKED = "**********"
# A shorter secret is not looked for in other text, where it would match by chance.
SHORTEST_SOUGHT = 6
# Where pydantic, for one, has left out the middle of a value that it quotes.
CUT = re.compile(r"(\.{3}|\N{HORIZONTAL ELLIPSIS})")
# The keywords under which a JSON Schema gives values.
VALUE_KEYWORDS = ("const", "default", "enum", "examples")
# Up to `limit` checkpoints of each lineage. Lineages are in different threads or namespaces.
LINEAGES = f"""
WITH RECURSIVE walk AS (
    SELECT first.*, 1 AS depth
    FROM unnest(%(threads)s::bigint[], %(namespaces)s::text[], %(ids)s::text[])
        AS start(id, ns, at),
    LATERAL (
        SELECT * FROM consistency_checkpoint
        WHERE thread_id = start.id AND ns = start.ns AND checkpoint_id = start.at OFFSET 0
    ) AS first
    UNION ALL
    SELECT parent.*, depth + 1 FROM walk, LATERAL (
        SELECT * FROM consistency_checkpoint
        WHERE thread_id = walk.thread_id AND ns = walk.ns AND checkpoint_id = walk.parent_id
        OFFSET 0
    ) AS parent
    WHERE depth < %(limit)s
), chosen AS (SELECT *, row_number() OVER () AS position FROM walk) {steps.OF_MANY}"""
BLOB_TREES = f"""
WITH RECURSIVE tree(thread, digest) AS (
    SELECT * FROM unnest(%(threads)s::bigint[], %(roots)s::text[]::uuid[])
    UNION
    SELECT thread, child FROM tree, LATERAL (
        SELECT unnest(refs) AS child FROM consistency_blob
        WHERE thread_id = tree.thread AND digest = tree.digest
    ) AS children
)
SELECT thread, uuid_send(tree.digest) AS digest, blob.data, {steps.REFS.format("blob")} AS refs
FROM tree, LATERAL (
    SELECT data, refs FROM consistency_blob
    WHERE thread_id = tree.thread AND digest = tree.digest OFFSET 0
) AS blob
"""
LAST_ORDERS = """
SELECT thread.id, work_order FROM consistency_thread AS thread
JOIN consistency_run AS run ON run.id = last_run WHERE thread.id = ANY(%(threads)s::bigint[])
"""

# A field's name, with its value or something that was written to it.
Stored = tuple[str, Pieces]


class Mask:
    """Hides what is held under a secret name, at any depth, and copies of it in other places."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = frozenset(names)
        self._texts: set[str] = set()
        self._pattern: re.Pattern[str] | None = None

    def __bool__(self) -> bool:
        return bool(self.names)

    def learn(self, value: Any) -> None:
        """Note the secrets that a value holds, so that their copies can be hidden."""
        if self.names:
            with contextlib.suppress(UnstorableValue):
                self._note(to_plain(value), is_secret=False)
                self._note(to_plain(list(_unwrapped(value))), is_secret=True)

    def hide(self, value: Any) -> Any:
        if not self.names:
            return value
        plain = to_plain(value)
        self._note(plain, is_secret=False)
        return self._hidden(plain, self.names)

    def field(self, name: str, value: Any) -> Any:
        (hidden,) = self.hide({name: value}).values()
        return hidden

    def schema(self, schema: Any) -> Any:
        """Under a secret name a JSON Schema describes the field. Only values there are secret."""
        if not self.names:
            return schema
        return self._hidden(self._without_values(to_plain(schema), is_secret=False), names=())

    def text(self, text: str) -> str:
        # Names, error messages and tracebacks are cut with no mark when stored, names the shortest.
        return self.excerpt(text) if len(text) >= LONGEST_NAME else self._without_copies(text)

    def excerpt(self, text: str) -> str:
        """For a text that may begin or end in the middle of a secret."""
        return _without_end(_without_start(self._without_copies(text), self._texts), self._texts)

    def touches(self, value: Any) -> bool:
        return bool(self.names) and self.hide(value) != to_plain(value)

    def _without_copies(self, text: str) -> str:
        if not self._texts:
            return text
        if self._pattern is None:
            longest_first = sorted(self._texts, key=len, reverse=True)
            self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        parts = CUT.split(self._pattern.sub(MASKED, text))
        for cut in range(1, len(parts), 2):
            parts[cut - 1] = _without_start(parts[cut - 1], self._texts)
            parts[cut + 1] = _without_end(parts[cut + 1], self._texts)
        return "".join(parts)

    def _note(self, plain: Any, *, is_secret: bool) -> None:
        if isinstance(plain, dict):
            for name, inner in plain.items():
                if name == "response_schema" and not (is_secret or name in self.names):
                    self._without_values(inner, is_secret=False)  # Or "string" would be a secret.
                else:
                    self._note(inner, is_secret=is_secret or name in self.names)
        elif isinstance(plain, list):
            for inner in plain:
                self._note(inner, is_secret=is_secret)
        elif is_secret and len(text := str(plain)) >= SHORTEST_SOUGHT and text not in self._texts:
            # An error message usually quotes a text, which escapes some of its characters.
            self._texts |= {text, repr(text)[1:-1], json.dumps(text)[1:-1]}
            self._pattern = None

    def _without_values(self, schema: Any, *, is_secret: bool) -> Any:
        """Also notes the values that it takes out."""
        if isinstance(schema, list):
            return [self._without_values(inner, is_secret=is_secret) for inner in schema]
        if not isinstance(schema, dict):
            return schema
        shown = {}
        for key, inner in schema.items():
            if key in VALUE_KEYWORDS and inner is not None:
                self._note(inner, is_secret=is_secret)
                shown[key] = MASKED if is_secret else self.hide(inner)
            else:
                shown[key] = self._without_values(inner, is_secret=is_secret or key in self.names)
        return shown

    def _hidden(self, plain: Any, names: Container[str]) -> Any:
        if isinstance(plain, dict):
            return {
                self.text(name): MASKED
                if name in names and inner is not None
                else self._hidden(inner, names)
                for name, inner in plain.items()
            }
        if isinstance(plain, list):
            return [self._hidden(inner, names) for inner in plain]
        if isinstance(plain, str):
            return self.text(plain)
        return MASKED if str(plain) in self._texts else plain


def _without_start(text: str, secrets: Iterable[str]) -> str:
    """Masks the start of a secret with which the text ends."""
    starts = [
        at
        for secret in secrets
        if text[-SHORTEST_SOUGHT:] in secret
        for at in range(max(len(text) - len(secret), 0), len(text) - SHORTEST_SOUGHT + 1)
        if secret.startswith(text[at:])
    ]
    return text[: min(starts)] + MASKED if starts else text


def _without_end(text: str, secrets: Iterable[str]) -> str:
    """Masks the end of a secret with which the text begins."""
    return _without_start(text[::-1], (secret[::-1] for secret in secrets))[::-1]


def _unwrapped(value: Any) -> Iterator[Any]:
    """What each `SecretStr` holds. Its plain form is already a mask, but a copy of it is not."""
    inside: Iterable[Any] = ()
    if isinstance(value, SECRETS):
        yield value.get_secret_value()
    elif isinstance(value, dict):
        inside = value.values()
    elif isinstance(value, list | tuple):
        inside = value
    elif layout := layout_of(value.__class__):
        inside = layout.fields(value).values()
    for each in inside:
        yield from _unwrapped(each)


def secret_names(graph_id: str) -> list[str]:
    """A graph that is unknown, or no longer deployed, gets the names of all the others."""
    if deployment := deployments().get(graph_id):
        return deployment.options.secret_fields
    return [name for each in deployments().values() for name in each.options.secret_fields]


def graphs_with_secrets() -> list[str]:
    return [name for name in deployments() if secret_names(name)]


async def mask_of(thread: int, graph_id: str, run: int | None = None) -> Mask:
    mask = (await masks_of([(thread, graph_id)]))[thread, graph_id]
    if mask and run:
        _learn_order(mask, (await run_by_key(run)).work_order)
    return mask


async def masks_of(pairs: Iterable[tuple[int, str]]) -> dict[tuple[int, str], Mask]:
    """By thread and graph, masks that know the secrets in that thread's latest state and run."""
    masks = {(thread, graph_id): Mask(secret_names(graph_id)) for thread, graph_id in pairs}
    wanted = {key: mask for key, mask in masks.items() if mask}
    if not wanted:
        return masks
    threads = list({thread for thread, _ in wanted})
    stored = await _stored_in(threads)
    blob_rows = await _blob_rows(stored)
    orders = dict(await postgres.fetch(LAST_ORDERS, threads=threads))
    for (thread, _), mask in wanted.items():
        _learn_state(mask, stored[thread], blob_rows[thread])
        if thread in orders:
            _learn_order(mask, orders[thread])
    return masks


async def _stored_in(threads: list[int]) -> dict[int, list[Stored]]:
    """By thread, all that its latest state is made of. Any field may hold a secret deep inside."""
    heads = await steps.heads(threads)
    latest = heads + await steps.inner_heads(heads)
    stored: dict[int, list[Stored]] = {thread: [] for thread in threads}
    for step in latest:
        stored[step.thread] += _fields_of(step)
    async for step, channels in _replay_paths(latest):
        stored[step.thread] += [each for each in _fields_of(step) if each[0] in channels]
    return stored


def _fields_of(step: Step) -> list[Stored]:
    values = [(name, value.pieces) for name, value in step.record.values.items()]
    return values + [(write.channel, write.pieces) for write in step.writes]


async def _replay_paths(latest: list[Step]) -> AsyncIterator[tuple[Step, set[str]]]:
    """As `steps.replay_path`, but for many threads in each statement."""
    paths = [(step, step.record.deltas) for step in latest]
    size = 16
    while paths := [(step, channels) for step, channels in paths if channels and step.parent_id]:
        ancestors = await _ancestors([step for step, _ in paths], size)
        unfinished = []
        for start, channels in paths:
            step = start
            while channels and (parent := ancestors.get((step.thread, step.ns, step.parent_id))):
                yield parent, channels
                step, channels = parent, channels & parent.record.valueless
            if step is not start:  # Or else its parent has been deleted meanwhile.
                unfinished.append((step, channels))
        paths, size = unfinished, min(size * 4, 256)


async def _ancestors(children: list[Step], limit: int) -> dict[tuple[int, str, str], Step]:
    rows = await postgres.fetch(
        LINEAGES,
        threads=[step.thread for step in children],
        namespaces=[step.ns for step in children],
        ids=[step.parent_id for step in children],
        limit=limit,
        as_of=steps.NO_LIMIT,
    )
    # A row without a namespace stands for a thread that has been archived meanwhile.
    found = steps.from_rows([row for row in rows if row.ns is not None])
    return {(step.thread, step.ns, step.record.checkpoint_id): step for step in found}


async def _blob_rows(stored: dict[int, list[Stored]]) -> dict[int, list[Any]]:
    """By thread, and still packed, so that a damaged one spoils no other thread's mask."""
    roots = [
        (thread, piece.hex())
        for thread, fields in stored.items()
        for _, pieces in fields
        for piece in pieces
        if type(piece) is Digest
    ]
    by_thread: dict[int, list[Any]] = {thread: [] for thread in stored}
    if roots:
        threads, digests = map(list, zip(*roots, strict=True))
        for row in await postgres.fetch(BLOB_TREES, threads=threads, roots=digests):
            by_thread[row.thread].append(row)
    return by_thread


def _learn_order(mask: Mask, order: bytes) -> None:
    """Its input, context or config may hold a secret that never reaches the state."""
    with contextlib.suppress(UnreadableValue):
        for part in payloads.load(order).values():
            mask.learn(part)


def _learn_state(mask: Mask, stored: list[Stored], blob_rows: list[Any]) -> None:
    blobs: dict[bytes, Pieces] = {}
    with contextlib.suppress(UnreadableValue):
        found = unpack_each([row.data for row in blob_rows], [row.refs for row in blob_rows])
        blobs.update(zip([row.digest for row in blob_rows], found, strict=True))
    # Names of fields and of classes are stored as they are, so most long fields need no decoding.
    signs = [b"Secret", *(name.encode() for name in mask.names)]
    for name, pieces in stored:
        with contextlib.suppress(UnreadableValue, KeyError):  # A blob is damaged, or has gone.
            data = join(pieces, blobs)
            if name in mask.names or any(sign in data for sign in signs):
                mask.learn({name: decode(data)})
