"""The format of `bytea` columns: one byte that names the codec, then the encoded value.

With encryption on, a column holds the byte `ENCRYPTED`, the key's id, and then that payload
encrypted.
"""

from collections.abc import Sequence
from typing import Any

from cryptography.exceptions import InvalidTag

from consistency.base.encryption_keys import ID_SIZE, SETTING, Key, keyring
from consistency.base.values.codec import decode, encode
from consistency.base.values.errors import UnreadableValue

MSGPACK, ENCRYPTED = b"\x01", b"\x02"


def dump(value: Any) -> bytes:
    return dump_with(keyring().writing, value)


def dump_with(key: Key | None, value: Any) -> bytes:
    return _seal_with(key, MSGPACK + encode(value))


def load(payload: bytes | memoryview) -> Any:
    return decode(_encoded(payload))


def load_all(payloads: Sequence[bytes]) -> Any:
    """Decode them as one msgpack array, since each call of the decoder has a fixed cost."""
    return decode(b"".join([b"\xdd", len(payloads).to_bytes(4), *map(_encoded, payloads)]))


def _encoded(payload: bytes | memoryview) -> bytes:
    plain = unseal(payload)
    if not plain:
        raise UnreadableValue("Cannot read a stored value: it has no bytes.")
    if plain[:1] != MSGPACK:
        raise UnreadableValue(f"Codec {plain[0]} is unknown: a newer release wrote this value.")
    return plain[1:]


def are_same(one: bytes, other: bytes) -> bool:
    """Whether two payloads hold the same value, even if different keys encrypted them."""
    return one == other or unseal(one) == unseal(other)


def prefix() -> bytes:
    """How every payload that this process writes begins."""
    key = keyring().writing
    return ENCRYPTED + key.id if key else MSGPACK


def seal(plain: bytes) -> bytes:
    return _seal_with(keyring().writing, plain)


def _seal_with(key: Key | None, plain: bytes) -> bytes:
    return ENCRYPTED + key.id + key.cipher.encrypt(plain, None) if key else plain


def unseal(payload: bytes | memoryview) -> bytes:
    if payload[:1] != ENCRYPTED:
        return bytes(payload)
    key_id, sealed = bytes(payload[1 : 1 + ID_SIZE]), payload[1 + ID_SIZE :]
    key = keyring().by_id.get(key_id)
    if key is None:
        raise UnreadableValue(
            f"Cannot read a stored value: it needs key {key_id.hex()}, which {SETTING} lacks."
        )
    try:
        return key.cipher.decrypt(sealed, None)
    except InvalidTag:
        raise UnreadableValue("Cannot read a stored value: its bytes are damaged.") from None
