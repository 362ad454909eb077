"""What a `bytea` column holds: one byte that names the codec, then the encoded value."""

from typing import Any

from consistency.values.codec import decode, encode
from consistency.values.errors import UnreadableValue

MSGPACK = b"\x01"


def dump(value: Any) -> bytes:
    return MSGPACK + encode(value)


def load(payload: bytes | memoryview) -> Any:
    if not payload:
        raise UnreadableValue("Cannot read a stored value: it has no bytes.")
    if payload[:1] != MSGPACK:
        raise UnreadableValue(f"Codec {payload[0]} is unknown: a newer release wrote this value.")
    return decode(bytes(payload[1:]))
