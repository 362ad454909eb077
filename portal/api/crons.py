"""Routes for crons."""

import uuid
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from django.db.models import F, OrderBy, QuerySet
from django.http import HttpResponse
from ninja import Router
from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict

from consistency.base.connections import orm
from consistency.base.values.jsoninput import from_json
from consistency.records.principal import Principal, Scope
from portal.api.handler import ApiRequest
from portal.api.headers import request_key
from portal.api.listing import SortedPage, new_id, page_response
from portal.api.responses import respond
from portal.assistants.rows import canonical_id
from portal.protocol.bodies import Body, Items, Name, RunSettings, StreamMode
from portal.schedules import crons, models
from portal.schedules.timing import Timing
from portal.searching import has_metadata

router = Router(tags=["Crons"])

TIMES = {"schedule", "timezone", "end_time", "enabled"}
SortField = Literal[
    "cron_id", "assistant_id", "thread_id", "created_at", "updated_at", "next_run_date", "end_time"
]
OtherField = Literal[
    "schedule", "timezone", "enabled", "on_run_completed", "payload", "metadata", "user_id", "now"
]


def _parse_datetime(text: Any) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
        if moment.tzinfo and 1970 < moment.year < 9999:
            return moment.astimezone(UTC)
    except (TypeError, ValueError):
        pass
    raise ValueError("expected a date and time with an offset, such as 2030-01-31T09:00:00Z")


class CronChange(RunSettings):
    schedule: Name = Field(default="", max_length=500)
    timezone: Name = "UTC"
    end_time: Annotated[datetime, BeforeValidator(_parse_datetime)] | None = None
    enabled: bool = True
    on_run_completed: Literal["delete", "keep"] = "delete"
    stream_mode: StreamMode | Items[StreamMode] = "values"

    def times(self) -> dict[str, Any]:
        return self.model_dump(include=TIMES, exclude_unset=True)

    def run_body(self) -> dict[str, Any]:
        fields = self.model_dump(exclude=TIMES, exclude_unset=True)
        if "on_run_completed" in fields:
            fields["on_completion"] = fields.pop("on_run_completed")
        return fields


class CronCreate(CronChange):
    assistant_id: str
    schedule: Name = Field(max_length=500)


class CronFilter(Body):
    assistant_id: str | None = None
    thread_id: Name | None = None
    enabled: bool | None = None
    metadata: dict[str, Any] = {}

    def matching(self, principal: Principal) -> QuerySet[models.Cron]:
        given = {
            "assistant_id": self.assistant_id and canonical_id(self.assistant_id),
            "thread__thread_id": self.thread_id,
            "enabled": self.enabled,
        }
        wanted = {field: value for field, value in given.items() if value is not None}
        return crons.all_crons().filter(principal.visible, has_metadata(self.metadata), **wanted)


class CronSearch(CronFilter, SortedPage):
    sort_by: SortField = "created_at"
    select: Items[Literal[SortField, OtherField, "last_run_id", "last_error"]] = []


class Cron(TypedDict):
    cron_id: uuid.UUID
    assistant_id: str
    thread_id: str | None
    schedule: str
    timezone: str
    end_time: datetime | None
    enabled: bool
    on_run_completed: str | None
    payload: dict[str, Any]
    metadata: dict[str, Any]
    user_id: str | None
    next_run_date: datetime | None
    last_run_id: uuid.UUID | None
    last_error: str | None
    now: datetime
    created_at: datetime
    updated_at: datetime


@router.post("/runs/crons", response=Cron)
async def create_cron(request: ApiRequest, body: CronCreate) -> HttpResponse:
    """Each firing gets a new thread."""
    return await _create(request, None, body)


@router.post("/threads/{thread_id}/runs/crons", response=Cron)
async def create_thread_cron(request: ApiRequest, thread_id: str, body: CronCreate) -> HttpResponse:
    _check_webhook(request, body)
    return await _create(request, thread_id, body)


@router.post("/runs/crons/search", response=list[Cron])
async def search_crons(request: ApiRequest, body: CronSearch) -> HttpResponse:
    field = F("thread_name" if body.sort_by == "thread_id" else body.sort_by)
    order = OrderBy(field, descending=body.sort_order == "desc", nulls_last=True)
    matching = body.matching(request.principal).order_by(order, "id")
    page = matching[body.offset : body.offset + body.limit]
    found = await orm.search(lambda: list(page))
    is_all = not body.offset and len(found) < body.limit
    total = len(found) if is_all else await orm.search(matching.count)
    return page_response(map(_cron_json, found), total, body, body.select)


@router.post("/runs/crons/count", response=int)
async def count_crons(request: ApiRequest, body: CronFilter) -> HttpResponse:
    return respond(await orm.search(body.matching(request.principal).count))


@router.patch("/runs/crons/{cron_id}", response=Cron)
async def update_cron(request: ApiRequest, cron_id: uuid.UUID, body: CronChange) -> HttpResponse:
    """Metadata is merged, and any other field is replaced. A null `end_time` clears it."""
    _check_webhook(request, body)
    times = body.times()
    # `Body` drops nulls, so look in the raw JSON for an explicit null.
    if "end_time" in from_json(request.body or b"{}"):
        times["end_time"] = body.end_time
    cron = await crons.update_cron(request.principal, cron_id, times, body.run_body())
    return respond(_cron_json(cron))


@router.delete("/runs/crons/{cron_id}", response={204: None})
async def delete_cron(request: ApiRequest, cron_id: uuid.UUID) -> HttpResponse:
    await crons.delete_cron(request.principal, cron_id)
    return HttpResponse(status=204)


def _check_webhook(request: ApiRequest, body: CronChange) -> None:
    """A webhook sends thread state, so it needs the `read` scope.

    A new cron with no thread is exempt: its runs see nothing but the cron's own input.
    """
    if body.webhook is not None:
        request.principal.require(Scope.READ, "A webhook on this cron")


async def _create(request: ApiRequest, thread_id: str | None, body: CronCreate) -> HttpResponse:
    key, timing = request_key(request), Timing(**body.times())
    cron_id = uuid.UUID(new_id(key))
    cron = await crons.create_cron(
        request.principal, cron_id, thread_id, timing, body.run_body(), key
    )
    return respond(_cron_json(cron))


def _cron_json(cron: models.Cron) -> dict[str, Any]:
    payload = crons.payload_of(cron)
    on_run_completed = payload.pop("on_completion", None if cron.thread_id else "delete")
    known = vars(cron) | {
        "thread_id": cron.thread_name,
        "payload": payload,
        "metadata": payload.get("metadata", {}),
        "on_run_completed": on_run_completed,
        "user_id": None,
        "last_error": cron.last_error or None,
    }
    return {field: known[field] for field in Cron.__annotations__}
