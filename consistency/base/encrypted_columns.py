"""Encryption inside `text` and `jsonb` columns, which hold the plain form when there is no key.

Statements seal and unseal with these functions. Give the column its field from `fields.py`, so
that `interlock reencrypt` finds it.
"""

import base64
import contextlib
import json
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from consistency.base import payloads
from consistency.base.encryption_keys import ID_SIZE, Key, keyring
from consistency.base.values.errors import UnreadableValue

# Not ASCII, so that release 0.1.0 fails to sign with a sealed secret, and the try is made again.
MARK = "\N{SECTION SIGN}sealed:"
# The part of a payload that names its key. It is written in hex, where SQL can compare it.
HEAD = 1 + ID_SIZE


def seal_text(text: str) -> str:
    """An empty text stays empty. One that only looks sealed is wrapped, even with no key."""
    key = keyring().writing
    return _sealed(text, key) if (text and key) or text.startswith(MARK) else text


def unseal_text(stored: str) -> str:
    if not stored.startswith(MARK):
        return stored
    written = stored.removeprefix(MARK)
    try:
        payload = bytes.fromhex(written[: 2 * HEAD]) + base64.b64decode(written[2 * HEAD :])
    except ValueError:
        raise UnreadableValue("Cannot read a stored value: its bytes are damaged.") from None
    return str(payloads.load(payload))


def seal_document(document: str) -> str:
    """A JSON object as one JSON string, which Postgres cannot look into."""
    key = keyring().writing
    return json.dumps(_sealed(document, key)) if key else document


def unseal_document(stored: str) -> str:
    return unseal_text(json.loads(stored)) if stored.startswith('"') else stored


def seal_terms(document: str) -> str:
    """JSON with each name and scalar sealed on its own. Equal ones stay equal, so `@>` works."""
    return _with_terms_sealed(document, keyring().writing)


def forms_of_terms(document: str) -> list[str]:
    """Each form that `seal_terms` may have stored, for `column @> ANY(...)`."""
    keys = [None, *keyring().by_id.values()]
    return [_with_terms_sealed(document, key) for key in keys]


def unseal_terms(stored: str) -> str:
    def opened(term: Any) -> Any:
        # A client's own text may begin with the mark too.
        if isinstance(term, str) and term.startswith(MARK + payloads.ENCRYPTED.hex()):
            with contextlib.suppress(UnreadableValue):
                return json.loads(unseal_text(term))
        return term

    return json.dumps(_each_term(json.loads(stored), opened))


def _with_terms_sealed(document: str, key: Key | None) -> str:
    def sealed(term: Any) -> str:
        # To `jsonb`, 2.0 is 2, and 1e22 is that number as written.
        if isinstance(term, float) and term.is_integer():
            term = int(Decimal(repr(term)))
        return _sealed(json.dumps(term), key)

    return json.dumps(_each_term(json.loads(document), sealed)) if key else document


def _each_term(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {change(name): _each_term(inner, change) for name, inner in value.items()}
    if isinstance(value, list):
        return [_each_term(inner, change) for inner in value]
    return change(value)


def _sealed(text: str, key: Key | None) -> str:
    payload = payloads.dump_with(key, text)
    return MARK + payload[:HEAD].hex() + base64.b64encode(payload[HEAD:]).decode()
