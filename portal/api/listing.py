"""Bodies and responses that the routes for assistants, crons and the store share."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

from django.http import HttpResponse
from pydantic import Field

from consistency.records.threads.request_keys import RequestKey
from portal.api.responses import respond
from portal.protocol.bodies import LARGEST_PAGE, Body

Limit = Annotated[int, Field(ge=1, le=LARGEST_PAGE)]
Offset = Annotated[int, Field(ge=0, lt=2**31)]


class Page(Body):
    limit: Limit = 10
    offset: Offset = 0


class SortedPage(Page):
    sort_order: Literal["asc", "desc"] = "desc"


def page_response(
    items: Iterable[Mapping[str, Any]], total: int, page: Page, select: Sequence[str] = ()
) -> HttpResponse:
    found = [{field: each[field] for field in select or each} for each in items]
    return respond(found, headers=page_headers(page, total))


def page_headers(page: Page, total: int) -> dict[str, str]:
    headers = {"X-Pagination-Total": str(total)}
    if page.offset + page.limit < total:
        headers["X-Pagination-Next"] = str(page.offset + page.limit)
    return headers


def new_id(key: RequestKey | None) -> str:
    """An id for a new resource. A repeated request gets the same id, and so finds the resource."""
    if key is None:
        return str(uuid.uuid4())
    return str(uuid.uuid5(uuid.UUID(bytes=key.fingerprint[:16]), ascii((key.client, key.key))))
