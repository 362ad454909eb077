"""Hides the fields that a graph lists in `secret_fields` from operators."""

import contextlib
import json
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

from consistency.approvals.kind import LONGEST_NAME
from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.values.classes import SECRETS
from consistency.base.values.codec import decode
from consistency.base.values.errors import UnreadableValue, UnstorableValue
from consistency.base.values.jsonform import to_plain
from consistency.base.values.layout import layout_of
from consistency.records.runs.rows import run_by_key
from consistency.storage.checkpoints import latest
from portal.deployment import deployments

MASKED = "**********"
# A shorter secret would match other text by chance, so it is looked for only as a whole word.
SHORTEST_SUBSTRING, SHORTEST_WORD = 6, 3
# An ellipsis marks where a library such as Pydantic has cut the middle out of a quoted value.
ELLIPSIS = re.compile(r"(\.{3}|\N{HORIZONTAL ELLIPSIS})")
# The keywords under which a JSON Schema gives values.
VALUE_KEYWORDS = ("const", "default", "enum", "examples")
LAST_SPECS = """
SELECT thread.id, thread.graph_id, thread.client_id, thread.thread_id, last_run, work_order,
    (SELECT shape_id FROM consistency_quarantine WHERE thread_id = thread.id) AS refused_by
FROM consistency_thread AS thread LEFT JOIN consistency_run AS run ON run.id = last_run
WHERE thread.id = ANY(%(threads)s::bigint[])
"""


class Mask:
    """Hides what is held under a secret name, at any depth, and copies of it in other places."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = frozenset(names)
        # True if the thread may hold a secret under an old field name that is not in `names`.
        self.may_lack_names = False
        self._texts: set[str] = set()
        self._words: set[str] = set()
        self._pattern: re.Pattern[str] | None = None

    def __bool__(self) -> bool:
        return bool(self.names)

    def learn(self, value: Any) -> None:
        """Note the secrets that a value holds, so that their copies can be hidden."""
        if self.names:
            with contextlib.suppress(UnstorableValue):
                self._collect(to_plain(value), is_secret=False)
                self._collect(to_plain(list(_secret_values(value))), is_secret=True)

    def hide(self, value: Any) -> Any:
        if not self.names:
            return value
        plain = to_plain(value)
        self._collect(plain, is_secret=False)
        return self._hidden(plain, self.names)

    def field(self, name: str, value: Any) -> Any:
        (hidden,) = self.hide({name: value}).values()
        return hidden

    def schema(self, schema: Any) -> Any:
        """Masks a secret field's default, enum and examples in a JSON Schema, but not its type."""
        if not self.names:
            return schema
        return self._hidden(self._without_values(to_plain(schema), is_secret=False), names=())

    def text(self, text: str) -> str:
        # Stored names, messages and tracebacks are truncated without an ellipsis, perhaps inside
        # a secret. Names have the lowest limit, so a shorter text was not truncated.
        return self.excerpt(text) if len(text) >= LONGEST_NAME else self._without_copies(text)

    def excerpt(self, text: str) -> str:
        """For a text that may begin or end in the middle of a secret."""
        return _without_end(_without_start(self._without_copies(text), self._texts), self._texts)

    def touches(self, value: Any) -> bool:
        return bool(self.names) and self.hide(value) != to_plain(value)

    def _without_copies(self, text: str) -> str:
        if not (self._texts or self._words):
            return text
        if self._pattern is None:
            longest_first = sorted(self._texts, key=len, reverse=True)
            words = [rf"(?<!\w){re.escape(word)}(?!\w)" for word in self._words]
            self._pattern = re.compile("|".join([*map(re.escape, longest_first), *words]))
        parts = ELLIPSIS.split(self._pattern.sub(MASKED, text))
        for cut in range(1, len(parts), 2):
            parts[cut - 1] = _without_start(parts[cut - 1], self._texts)
            parts[cut + 1] = _without_end(parts[cut + 1], self._texts)
        return "".join(parts)

    def _collect(self, plain: Any, *, is_secret: bool) -> None:
        if isinstance(plain, dict):
            for name, inner in plain.items():
                if name == "response_schema" and not (is_secret or name in self.names):
                    self._without_values(inner, is_secret=False)  # Or "string" would be a secret.
                else:
                    self._collect(inner, is_secret=is_secret or name in self.names)
        elif isinstance(plain, list):
            for inner in plain:
                self._collect(inner, is_secret=is_secret)
        elif is_secret and (text := str(plain)) not in self._texts:
            if len(text) >= SHORTEST_SUBSTRING:
                # An error message usually quotes a text, which escapes some of its characters.
                self._texts |= {text, repr(text)[1:-1], json.dumps(text)[1:-1]}
            elif len(text) >= SHORTEST_WORD and type(plain) in (str, int):
                self._words.add(text)
            self._pattern = None

    def _without_values(self, schema: Any, *, is_secret: bool) -> Any:
        """The schema with secret values masked. Those values are also learnt as secrets."""
        if isinstance(schema, list):
            return [self._without_values(inner, is_secret=is_secret) for inner in schema]
        if not isinstance(schema, dict):
            return schema
        shown = {}
        for key, inner in schema.items():
            if key in VALUE_KEYWORDS and inner is not None:
                self._collect(inner, is_secret=is_secret)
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
    """If the text ends with the first part of a secret, masks that part."""
    starts = [
        at
        for secret in secrets
        if text[-SHORTEST_SUBSTRING:] in secret
        for at in range(max(len(text) - len(secret), 0), len(text) - SHORTEST_SUBSTRING + 1)
        if secret.startswith(text[at:])
    ]
    return text[: min(starts)] + MASKED if starts else text


def _without_end(text: str, secrets: Iterable[str]) -> str:
    """If the text begins with the last part of a secret, masks that part."""
    return _without_start(text[::-1], (secret[::-1] for secret in secrets))[::-1]


def _secret_values(value: Any) -> Iterator[Any]:
    """The contents of each `SecretStr`. A `SecretStr` masks itself, but not copies of its text."""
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
        yield from _secret_values(each)


def secret_names(graph_id: str) -> list[str]:
    """A graph that is unknown, or no longer deployed, gets the names of all the others."""
    if deployment := deployments().get(graph_id):
        return list(deployment.secret_fields)
    return [name for each in deployments().values() for name in each.secret_fields]


def graphs_with_secrets() -> list[str]:
    return [name for name in deployments() if secret_names(name)]


async def mask_of(thread: int, graph_id: str, run: int | None = None) -> Mask:
    mask = (await masks_of([(thread, graph_id)]))[thread, graph_id]
    if mask and run:
        _learn_spec(mask, (await run_by_key(run)).work_order)
    return mask


async def masks_of(pairs: Iterable[tuple[int, str]]) -> dict[tuple[int, str], Mask]:
    """By thread and graph, masks that know the secrets in that thread's latest state and run."""
    pairs = list(pairs)
    threads = list({thread for thread, graph_id in pairs if secret_names(graph_id)})
    rows = await postgres.fetch(LAST_SPECS, threads=threads) if threads else []
    incomplete = [row.id for row in rows if not await _learn_renames(row)]
    masks = {(thread, graph_id): Mask(secret_names(graph_id)) for thread, graph_id in pairs}
    wanted: dict[int, list[Mask]] = {}
    for (thread, _), mask in masks.items():
        if mask:
            mask.may_lack_names = thread in incomplete
            wanted.setdefault(thread, []).append(mask)
    if not wanted:
        return masks
    async for thread, name, data in latest.encoded_fields(threads):
        for mask in wanted[thread]:
            _learn_field(mask, name, data)
    for row in rows:
        for mask in wanted[row.id] if row.work_order else ():
            _learn_spec(mask, row.work_order)
    return masks


async def _learn_renames(thread: Any) -> bool:
    """Builds a factory's graph to learn the old names of a quarantined thread's secret fields.

    Returns False inside a transaction, which Postgres would end while a slow factory runs.
    """
    deployment = deployments().get(thread.graph_id)
    is_factory = deployment and deployment.deployed.is_factory
    if deployment and is_factory and thread.refused_by not in (None, *deployment.seen_schemas):
        if postgres.is_in_transaction():
            return False
        with contextlib.suppress(Exception):  # A page must open even if the factory fails.
            async with deployment.for_thread(thread) as graph:
                deployment.schema_of(graph)
    return True


def _learn_spec(mask: Mask, spec: bytes) -> None:
    """A run's input, context or config may hold a secret that never reaches the state."""
    with contextlib.suppress(UnreadableValue):
        for part in payloads.load(spec).values():
            mask.learn(part)


def _learn_field(mask: Mask, name: str, data: bytes) -> None:
    # Names of fields and of classes are stored as they are, so most long fields need no decoding.
    if name in mask.names or any(sign.encode() in data for sign in ("Secret", *mask.names)):
        with contextlib.suppress(UnreadableValue):
            mask.learn({name: decode(data, salvage=True)})
