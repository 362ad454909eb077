"""Idempotency keys for providers. None is random, so a call whose record is lost keeps its key.

Calls that look alike form a series, and the nth call of a series gets the nth key. The count
commits with each call's intent, so a failover or a restore loses both or neither. Erasure and
retention never reset a count, so no key is given to two effects.
"""

import hashlib
import re
import uuid
from typing import Any

from consistency.base.values.codec import encode

# `wanted` has a row, with the installation's `name`, if a key is needed. The key has the form of a
# version 4 UUID, since some providers check that.
NEXT_KEY = """counted AS (
    INSERT INTO consistency_keyseries AS old (id, keys_used) SELECT %(series)s, 1 FROM wanted
    ON CONFLICT (id) DO UPDATE SET keys_used = old.keys_used + 1 RETURNING id, keys_used
), next_key AS (
    SELECT overlay(overlay(left(encode(
        sha256(uuid_send(wanted.name) || uuid_send(id) || int8send(keys_used)), 'hex'
    ), 32) PLACING '4' FROM 13) PLACING '8' FROM 17)::uuid AS key FROM counted, wanted
)"""
# Parts of the class names that HTTP clients and SDKs give to errors where no reply arrived.
NO_REPLY = re.compile("Timeout|TimedOut|Deadline|Connect|Transport|Network|Protocol|Cancel|Rpc|SSL")
STATUS_NAMES = ("status_code", "http_status", "status", "code")
# A gateway has timed out, or the provider is still working on a request with the same key.
STILL_UNDER_WAY = (408, 409, 502, 504)


def series_of(*parts: Any) -> uuid.UUID:
    return uuid.UUID(bytes=hashlib.sha256(encode(list(parts))).digest()[:16])


def is_reply(error: BaseException | None) -> bool:
    """Whether the error is the provider's final reply. A timed-out request may yet arrive."""
    seen: list[BaseException] = []
    while error and error not in seen:
        seen.append(error)
        error = error.__cause__ or error.__context__
    return not any(map(_may_still_arrive, seen))


def _may_still_arrive(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, BaseExceptionGroup):
        return True
    holders = (error, getattr(error, "response", None))
    statuses = [getattr(each, name, None) for each in holders for name in STATUS_NAMES]
    is_named = any(NO_REPLY.search(kind.__name__) for kind in type(error).__mro__)
    return is_named or any(status in STILL_UNDER_WAY for status in statuses)
