"""The headers that make a request safe to repeat, or conditional on the state."""

import hashlib
import json

from consistency.base.errors import Invalid
from consistency.base.values.jsoninput import from_json
from consistency.records.threads.request_keys import RequestKey
from consistency.state.thread_state import NO_STATE
from portal.api.handler import ApiRequest

LONGEST_KEY = 255


def request_key(request: ApiRequest) -> RequestKey | None:
    key = request.META.get("HTTP_IDEMPOTENCY_KEY")
    if key is None:
        return None
    if not 0 < len(key) <= LONGEST_KEY:
        raise Invalid(f"An Idempotency-Key is 1 to {LONGEST_KEY} characters.")
    # The body is parsed, so that spacing and the order of keys make no difference.
    parts = [request.path, from_json(request.body or b"{}")]
    if request.needs_new_thread:
        # Otherwise a key without `read` could repeat another key's request to get its result.
        parts.append(NO_STATE)
    content = json.dumps(parts, sort_keys=True)
    return RequestKey(request.principal.client, key, hashlib.sha256(content.encode()).digest())


def if_match(request: ApiRequest) -> list[str] | None:
    header = request.META.get("HTTP_IF_MATCH")
    if header is None or header.strip() == "*":
        return [NO_STATE] if request.needs_new_thread else None
    # A proxy that compresses responses marks their tags as weak.
    tags = [tag.strip().removeprefix("W/").strip('"') for tag in header.split(",")]
    return [tag for tag in tags if tag == NO_STATE or not request.needs_new_thread]
