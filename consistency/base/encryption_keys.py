"""The keys in `INTERLOCK_ENCRYPTION_KEYS`. The first one encrypts, and any of them decrypts."""

import functools
import hashlib
import os
from dataclasses import dataclass

from cryptography.hazmat.primitives.ciphers.aead import AESSIV

SETTING = "INTERLOCK_ENCRYPTION_KEYS"
# As the first key, this turns encryption off. The keys after it still decrypt.
NO_KEY = "none"
SHORTEST = 32
ID_SIZE = 4


@dataclass(frozen=True)
class Key:
    id: bytes
    # Deterministic, since stored payloads are compared. That reveals only which ones are equal.
    cipher: AESSIV


@dataclass(frozen=True)
class Keyring:
    writing: Key | None
    by_id: dict[bytes, Key]


@functools.cache
def keyring() -> Keyring:
    secrets = os.environ.get(SETTING, "").replace(",", " ").split()
    keys = [None if secret == NO_KEY else _derive(secret) for secret in secrets]
    return Keyring(keys[0] if keys else None, {key.id: key for key in keys if key})


def _derive(secret: str) -> Key:
    if len(secret) < SHORTEST:
        raise ValueError(
            f"A key in {SETTING} is shorter than {SHORTEST} characters. "
            "Make one with `openssl rand -hex 32`."
        )
    material = hashlib.shake_256(b"interlock payloads\n" + secret.encode()).digest(ID_SIZE + 64)
    return Key(material[:ID_SIZE], AESSIV(material[ID_SIZE:]))
