"""Encryption inside `text` and `jsonb` columns, which hold plain text when there is no key.

Raw SQL encrypts ("seals") and decrypts with these functions. Give the column a field from
`encrypted_fields.py`, so that `interlock reencrypt` finds it.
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

# Not ASCII, so that release 0.1.0 raises and retries instead of signing with a sealed secret.
MARK = "\N{SECTION SIGN}sealed:"
# The length of the payload prefix that names the key. It is stored as hex, for SQL to compare.
HEAD = 1 + ID_SIZE


def seal_text(text: str) -> str:
    """Empty text stays empty. Text that starts with `MARK` is wrapped even if there is no key."""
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
    """Encrypt a JSON object as one JSON string, which Postgres cannot search."""
    key = keyring().writing
    return json.dumps(_sealed(document, key)) if key else document


def unseal_document(stored: str) -> str:
    return unseal_text(json.loads(stored)) if stored.startswith('"') else stored


def seal_terms(document: str) -> str:
    """Encrypt each key and scalar separately. Equal terms stay equal, so `@>` still works."""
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
        # `jsonb` treats 2.0 as equal to 2, and 1e22 as exactly 10**22. Do the same.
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
