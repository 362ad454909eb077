"""The `approval=` option: an effect checks its own approval, however the graph reached it."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from consistency.base.values.codec import encode
from consistency.effects.errors import EffectError
from consistency.effects.keys import digest_of
from consistency.effects.records import Slot


class Grant(NamedTuple):
    """One thing that an operator approved in this turn."""

    action: int
    proposal: int
    args: Any
    used_by: Collection[str] = ()


class GrantStore(Protocol):
    async def has_spent(self, slot: str) -> bool:
        """Whether this very call used an approval, on an earlier try."""

    async def grants(self, name: str) -> list[Grant]:
        """The approvals of the action `name` in this turn, newest first."""

    async def spend(self, grant: Grant, effect: str, slot: str) -> bool:
        """Use the approval. False if another call of that effect has used it."""


async def use_approval(
    store: GrantStore,
    name: str,
    effect: str,
    slot: Slot,
    values: Mapping[str, Any],
    node_paths: Sequence[str],
) -> None:
    """Spend a matching approval, or raise. Each effect may use an approval once.

    So a booking and a charge can share one approval. If the effect is a node, `node_paths` has its
    current and then its former names. A rename can change `effect`, and must not allow a second
    use.
    """
    call = hashlib.sha256(encode([effect, *slot])).hexdigest()
    if await store.has_spent(call):
        return
    grants = await store.grants(name)
    matching = [grant for grant in grants if not _differences(grant, values)]
    for grant in matching:
        if any(f"node {path}" in grant.used_by for path in node_paths[1:]):
            continue
        if node_paths:
            await store.spend(grant, f"node {node_paths[0]}", "")
        if await store.spend(grant, effect, call):
            return
    if matching:
        cause = "it has already been used"
    elif grants:
        cause = f"what was approved differs in {', '.join(_differences(grants[0], values))}"
    else:
        cause = "this turn has none"
    raise EffectError(
        f"Nothing was sent: this needs an operator's approval of {name!r}, and {cause}."
    )


def _differences(grant: Grant, values: Mapping[str, Any]) -> list[str]:
    approved = grant.args if isinstance(grant.args, Mapping) else {}
    return [
        name
        for name, value in values.items()
        if name not in approved
        or digest_of({name: approved[name]}, name) != digest_of({name: value}, name)
    ]
