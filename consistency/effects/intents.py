"""What identifies one call of an effect, and what is recorded about it beforehand."""

import hashlib
import re
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from consistency.base import payloads
from consistency.base.values.codec import encode
from consistency.effects.declaration import Declaration
from consistency.effects.errors import EffectError
from consistency.effects.keys import digest_of
from consistency.effects.ledger import MODEL_LABEL, NODE_LABEL, TaskCalls
from consistency.effects.places import CallingTask, parse_position
from consistency.effects.records import EffectKind, Intent, Slot

# The record names a larger argument by its digest.
LARGEST_SHOWN_FIELD = 2048


def business_key(declared: Declaration, thread: int, node_path: str, digest: str) -> str:
    """`digest` is that of the key fields."""
    owner = thread if declared.scope == "thread" else None
    return _hash([owner, declared.identity(node_path), digest])


def take_slot(
    declared: Declaration, thread: int, task: CallingTask, scope: TaskCalls, values: dict[str, Any]
) -> tuple[Slot, str | None]:
    """The call's slot and its business key. With no key, the slot is reserved."""
    label = {EffectKind.NODE: NODE_LABEL, EffectKind.MODEL: MODEL_LABEL}.get(
        declared.kind, declared.label
    )
    if declared.key_fields is not None:
        digest = digest_of(values, declared.label)
        key = business_key(declared, thread, task.node_path, digest)
        # Two functions of one name may be called in one node.
        slot = Slot(scope.position, label, digest if label == NODE_LABEL else key, 0)
        scope.reached.add(slot)
        return slot, key
    if declared.kind is EffectKind.CALL:
        digest = digest_of(values, declared.label)
    else:
        # An edit may change a node's state without making it another execution.
        digest = _hash(values) if declared.kind is EffectKind.MODEL else ""
    return scope.reserve(label, digest), None


def intent_for(
    declared: Declaration,
    task: CallingTask,
    slot: Slot,
    key: str | None,
    likeness: Any,
    arguments: dict[str, Any],
) -> Intent:
    # Key fields stay whole, since a migration works the key out from them again.
    whole = declared.key_fields or ()
    shown = {k: v if k in whole else shortened(v) for k, v in arguments.items()}
    return Intent(
        slot=slot,
        kind=declared.kind,
        name=declared.label,
        node=task.node_path,
        arguments=payloads.dump(shown),
        business_key=key,
        likeness=likeness,
        is_global=bool(key) and declared.scope == "global",
        ttl=declared.ttl if key else 0,
        result_schema=declared.result_type.schema,
    )


def likeness_of(
    declared: Declaration, task: CallingTask, slot: Slot, values: dict[str, Any]
) -> Any:
    """See `Intent`. `values` are those that the slot was taken with."""
    if declared.key_fields is not None:
        return [declared.identity(task.node_path), digest_of(values, declared.label)]
    if declared.kind is EffectKind.NODE:
        # Not the steps, since a model may take more or fewer of them the next time.
        return [[node, *which] for node, _, *which in parse_position(slot.position)[1]]
    return [task.node_path, slot.label, slot.digest]


def shortened(value: Any) -> Any:
    data = encode(value)
    if len(data) <= LARGEST_SHOWN_FIELD:
        return value
    gist = _gist(value)
    digest = hashlib.sha256(data if gist is value else encode(gist)).hexdigest()
    return f"({len(data):,} bytes, {digest[:16]})"


def matches_recorded(value: Any, recorded: Any) -> bool:
    """`recorded` is from an effect's arguments, and so may be shortened."""
    if is_shortened(recorded):
        # A record may hold the digest of a conversation as it was, ids and all.
        return recorded[-17:-1] in (_hash(_gist(value))[:16], _hash(value)[:16])
    try:
        return digest_of({"": _gist(value)}, "") == digest_of({"": _gist(recorded)}, "")
    except EffectError:
        return encode(value) == encode(recorded)  # It holds NaN.


def is_shortened(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"\([0-9,]+ bytes, [0-9a-f]{16}\)", value))


def _gist(value: Any) -> Any:
    """A conversation without the ids and token counts, which differ each time that it is had."""
    if not (isinstance(value, list) and value and all(isinstance(m, BaseMessage) for m in value)):
        return value
    return [
        [each.type, str(each.text), [[call["name"], call["args"]] for call in each.tool_calls]]
        if isinstance(each, AIMessage)
        else [each.type, each.content]
        for each in value
    ]


def _hash(value: Any) -> str:
    return hashlib.sha256(encode(value)).hexdigest()
