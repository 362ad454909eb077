"""Keeping the fields that a graph lists in `secret_fields` from operators' eyes."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from consistency import payloads
from consistency.checkpoints import steps
from consistency.checkpoints.sharing import Pieces, join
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
# Of each subgraph that is under way, and so has stored a step since the outermost graph did.
INNER_HEADS = f"""
WITH chosen AS (
    SELECT inner_head.*, row_number() OVER () AS position
    FROM unnest(%(threads)s::bigint[], %(fences)s::bigint[], %(ids)s::text[])
        AS head(id, fence, at),
    LATERAL (
        SELECT DISTINCT ON (ns) * FROM consistency_checkpoint
        WHERE thread_id = head.id AND ns > '' AND (fence, checkpoint_id) > (head.fence, head.at)
        ORDER BY ns DESC, fence DESC, checkpoint_id DESC
    ) AS inner_head
) {steps.OF_MANY}"""
LAST_ORDERS = """
SELECT thread.id, work_order FROM consistency_thread AS thread
JOIN consistency_run AS run ON run.id = last_run WHERE thread.id = ANY(%(threads)s::bigint[])
"""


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
        return self._hidden(plain)

    def field(self, name: str, value: Any) -> Any:
        (hidden,) = self.hide({name: value}).values()
        return hidden

    def text(self, text: str) -> str:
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

    def excerpt(self, text: str) -> str:
        """For a text that may begin or end in the middle of a secret."""
        return _without_end(_without_start(self.text(text), self._texts), self._texts)

    def touches(self, value: Any) -> bool:
        return bool(self.names) and self.hide(value) != to_plain(value)

    def _note(self, plain: Any, *, is_secret: bool) -> None:
        if isinstance(plain, dict):
            for name, inner in plain.items():
                self._note(inner, is_secret=is_secret or name in self.names)
        elif isinstance(plain, list):
            for inner in plain:
                self._note(inner, is_secret=is_secret)
        elif is_secret and len(text := str(plain)) >= SHORTEST_SOUGHT and text not in self._texts:
            # An error message usually quotes a text, which escapes some of its characters.
            self._texts |= {text, repr(text)[1:-1], json.dumps(text)[1:-1]}
            self._pattern = None

    def _hidden(self, plain: Any) -> Any:
        if isinstance(plain, dict):
            return {
                self.text(name): MASKED
                if name in self.names and inner is not None
                else self._hidden(inner)
                for name, inner in plain.items()
            }
        if isinstance(plain, list):
            return [self._hidden(inner) for inner in plain]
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
    latest = await _latest_steps(threads)
    orders = dict(await postgres.fetch(LAST_ORDERS, threads=threads))
    for (thread, _), mask in wanted.items():
        await _learn_from(thread, [step for step in latest if step.thread == thread], mask)
        if thread in orders:
            _learn_order(mask, orders[thread])
    return masks


async def _latest_steps(threads: list[int]) -> list[Step]:
    heads = await steps.heads(threads)
    rows = await postgres.fetch(
        INNER_HEADS,
        threads=[head.thread for head in heads],
        fences=[head.fence for head in heads],
        ids=[head.record.checkpoint_id for head in heads],
        as_of=steps.NO_LIMIT,
    )
    # A row without a namespace stands for a thread that has been archived meanwhile.
    return heads + steps.from_rows([row for row in rows if row.ns is not None])


def _learn_order(mask: Mask, order: bytes) -> None:
    """Its input, context or config may hold a secret that never reaches the state."""
    with contextlib.suppress(UnreadableValue):
        for part in payloads.load(order).values():
            mask.learn(part)


async def _learn_from(thread: int, latest: list[Step], mask: Mask) -> None:
    """Any field may hold a secret deep inside, so a thread with long ones costs a statement."""
    stored = [(name, value.pieces) for step in latest for name, value in step.record.values.items()]
    stored += [(write.channel, write.pieces) for step in latest for write in step.writes]
    blobs: dict[bytes, Pieces] = {}
    # Names of fields and of classes are stored as they are, so most long fields need no decoding.
    signs = [b"Secret", *(name.encode() for name in mask.names)]
    with contextlib.suppress(UnreadableValue):
        await steps.fetch_blobs(thread, [pieces for _, pieces in stored], blobs)
        for name, pieces in stored:
            with contextlib.suppress(UnreadableValue):
                data = join(pieces, blobs)
                if name in mask.names or any(sign in data for sign in signs):
                    mask.learn({name: decode(data)})
