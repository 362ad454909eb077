"""Keeping the fields that a graph lists in `secret_fields` from operators' eyes."""

import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any

from consistency import payloads
from consistency.checkpoints import steps
from consistency.checkpoints.sharing import Digest, Pieces, join
from consistency.checkpoints.steps import Step
from consistency.connections import postgres
from consistency.runs.rows import run_by_key
from consistency.values.codec import decode
from consistency.values.errors import UnreadableValue, UnstorableValue
from consistency.values.jsonform import to_plain
from portal.deployment import deployments

MASKED = "**********"
# A shorter secret is not looked for in other text, where it would match by chance.
SHORTEST_SOUGHT = 6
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
        return self._pattern.sub(MASKED, text)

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
    threads = [thread for thread, _ in wanted]
    heads = {head.thread: head for head in await steps.heads(threads)}
    orders = dict(await postgres.fetch(LAST_ORDERS, threads=threads))
    for (thread, _), mask in wanted.items():
        if thread in heads:
            await _learn_from(heads[thread], mask, is_alone=len(wanted) == 1)
        if thread in orders:
            _learn_order(mask, orders[thread])
    return masks


def _learn_order(mask: Mask, order: bytes) -> None:
    """Its input, context or config may hold a secret that never reaches the state."""
    with contextlib.suppress(UnreadableValue):
        for part in payloads.load(order).values():
            mask.learn(part)


async def _learn_from(step: Step, mask: Mask, *, is_alone: bool) -> None:
    """A long field costs a statement, so a list of threads reads only those that are secret."""
    stored = [(name, value.pieces) for name, value in step.record.values.items()]
    stored += [(write.channel, write.pieces) for write in step.writes]
    chosen = [
        (name, pieces)
        for name, pieces in stored
        if is_alone or name in mask.names or Digest not in map(type, pieces)
    ]
    blobs: dict[bytes, Pieces] = {}
    with contextlib.suppress(UnreadableValue):
        await steps.fetch_blobs(step.thread, [pieces for _, pieces in chosen], blobs)
        for name, pieces in chosen:
            with contextlib.suppress(UnreadableValue):
                mask.learn({name: decode(join(pieces, blobs))})
