"""The keys that providers get. None is random, so a call whose record was lost gets its key again.

Calls that look alike form a series, and the nth call of a series gets its nth key. The count is
stored with each call's intent, so a failover or a restore takes the two back together. No erasure
or retention resets a count, so no key is given to two effects.
"""

import hashlib
import re
import uuid
from typing import Any

from consistency.base.values.codec import encode

# `wanted` has a row, with the installation's `name`, if a key is needed. It is a version 4 UUID in
# form, since some providers check that.
NEXT_KEY = """counted AS (
    INSERT INTO consistency_keyseries AS old (id, keys_used) SELECT %(series)s, 1 FROM wanted
    ON CONFLICT (id) DO UPDATE SET keys_used = old.keys_used + 1 RETURNING id, keys_used
), next_key AS (
    SELECT overlay(overlay(left(encode(
        sha256(uuid_send(wanted.name) || uuid_send(id) || int8send(keys_used)), 'hex'
    ), 32) PLACING '4' FROM 13) PLACING '8' FROM 17)::uuid AS key FROM counted, wanted
)"""
# How HTTP clients and providers' SDKs name the errors that are no reply.
NO_REPLY = re.compile("Timeout|TimedOut|Deadline|Connect|Transport|Network|Protocol|Cancel|Rpc|SSL")
STATUS_NAMES = ("status_code", "http_status", "status", "code")
# A gateway has given up on the provider, or the provider is at work on the same key.
STILL_UNDER_WAY = (408, 409, 502, 504)


def series_of(*parts: Any) -> uuid.UUID:
    return uuid.UUID(bytes=hashlib.sha256(encode(list(parts))).digest()[:16])


def is_reply(error: BaseException | None) -> bool:
    """Whether the try that raised it is over. After a timeout, its request may yet arrive."""
    seen: list[BaseException] = []
    while error and error not in seen:
        seen.append(error)
        error = error.__cause__ or error.__context__
    return not any(map(_leaves_open, seen))


def _leaves_open(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, BaseExceptionGroup):
        return True
    holders = (error, getattr(error, "response", None))
    statuses = [getattr(each, name, None) for each in holders for name in STATUS_NAMES]
    is_named = any(NO_REPLY.search(kind.__name__) for kind in type(error).__mro__)
    return is_named or any(status in STILL_UNDER_WAY for status in statuses)
