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

# An argument of more bytes than this is recorded as its size and digest.
LARGEST_SHOWN_FIELD = 2048


def business_key(declared: Declaration, thread: int, node_path: str, digest: str) -> str:
    """`digest` is that of the key fields."""
    owner = thread if declared.scope == "thread" else None
    return _hash([owner, declared.identity(node_path), digest])


def take_slot(
    declared: Declaration, thread: int, task: CallingTask, scope: TaskCalls, values: dict[str, Any]
) -> tuple[Slot, str | None]:
    """Return the call's slot and business key. A call with no key reserves its slot."""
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
        # A node's digest is empty: after a state edit it is still the same execution.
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
    # Key fields are never shortened, since a migration recomputes the key from them.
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
    """Compute `Intent.likeness` from the `values` that were passed to `take_slot`."""
    if declared.key_fields is not None:
        return [declared.identity(task.node_path), digest_of(values, declared.label)]
    if declared.kind is EffectKind.NODE:
        # Leave out step numbers: a model may take more or fewer steps if the turn runs again.
        return [[node, *which] for node, _, *which in parse_position(slot.position)[1]]
    return [task.node_path, slot.label, slot.digest]


def shortened(value: Any) -> Any:
    data = encode(value)
    if len(data) <= LARGEST_SHOWN_FIELD:
        return value
    content = _content(value)
    digest = hashlib.sha256(data if content is value else encode(content)).hexdigest()
    return f"({len(data):,} bytes, {digest[:16]})"


def matches_recorded(value: Any, recorded: Any) -> bool:
    """`recorded` is from an effect's arguments, and so may be shortened."""
    if is_shortened(recorded):
        # A record may hold the digest of the whole messages, including their ids.
        return recorded[-17:-1] in (_hash(_content(value))[:16], _hash(value)[:16])
    try:
        return digest_of({"": _content(value)}, "") == digest_of({"": _content(recorded)}, "")
    except EffectError:
        return encode(value) == encode(recorded)  # It holds NaN.


def is_shortened(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"\([0-9,]+ bytes, [0-9a-f]{16}\)", value))


def _content(value: Any) -> Any:
    """Strip messages of ids and token counts, which differ each time a conversation is run."""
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
