"""Responses that follow a run to its end: a wait for its result, or a stream of its events."""

import re
from collections.abc import AsyncIterator, Collection, Iterable
from functools import partial
from urllib.parse import quote, urlencode

from consistency.base.connections import postgres
from consistency.base.errors import Invalid, NotFound
from consistency.base.values.jsonform import to_json, to_json_anyway
from consistency.engine.stream_modes import mode_of
from consistency.operations.runs.cancel import cancel_run
from consistency.queue.follow import GAP, START, Event, Position, follow, until_ended
from consistency.records.runs.models import Stop
from consistency.records.runs.rows import RunRow, run_if_exists
from consistency.records.runs.spec import RunSpec
from portal import reading
from portal.api.responses import EVENT_STREAM, LiveResponse
from portal.protocol.results import error_result, result_of, result_to_send, status_of
from portal.protocol.sent_questions import SentQuestions

EVENT_ID = re.compile(r"([0-9]{1,18})-([0-9]{1,18})")
KEEP_ALIVE = b": keep-alive\n\n"
DELETED = Event("error", to_json({"error": "NotFound", "message": "The thread was deleted."}))


def thread_path(thread_id: str) -> str:
    return f"/threads/{quote(thread_id, safe='')}"


def run_path(run: RunRow, thread_id: str) -> str:
    return f"{thread_path(thread_id)}/runs/{run.run_id}"


def stream_location(path: str, modes: Collection[str]) -> str:
    """The URL for reconnecting. It names the modes, because the SDKs do not send them again."""
    query = urlencode({"stream_mode": modes}, doseq=True)
    return f"{path}/stream?{query}" if query else f"{path}/stream"


def wait_response(
    run: RunRow, thread_id: str, *, cancels: bool = False, has_result: bool = True
) -> LiveResponse:
    async def content() -> AsyncIterator[bytes]:
        try:
            async for ended in until_ended(run):
                if ended is None:
                    yield b"\n"  # Blank lines keep the connection alive.
                elif has_result:
                    yield to_json_anyway(await result_to_send(ended, thread_id))
                else:
                    yield b"{}"
        except NotFound as error:
            yield to_json(error_result("NotFound", str(error)))

    rejoin = f"{run_path(run, thread_id)}/join"
    return _live(content(), "application/json", run, thread_id, rejoin, cancels)


def stream_response(
    run: RunRow,
    thread_id: str,
    spec: RunSpec,
    *,
    after: Position = START,
    modes: Collection[str] = (),
    cancels: bool = False,
) -> LiveResponse:
    """Stream the run's events. `modes` narrows them to some of the run's stream modes."""
    sent = SentQuestions(run, spec)

    async def wanted(events: list[Event]) -> bytes:
        events = [each for each in events if not modes or mode_of(each.name) in (None, *modes)]
        await sent.note_events(events, ends_run=bool(events) and events[-1].name == "end")
        return frames(events)

    async def content() -> AsyncIterator[bytes]:
        async for events in follow(run.run_id, after):
            yield await wanted(events)
            if events and events[-1].name == "end":
                return
        ended = await postgres.until_it_answers(partial(run_if_exists, run.id))
        if ended is None:
            ending = {"run_id": run.run_id, "status": "interrupted"}
            yield frames([DELETED, Event("end", to_json(ending))])
            return
        end = Event("end", to_json({"run_id": run.run_id, "status": status_of(ended)}))
        yield await wanted([*await last_events(ended, thread_id), end])

    rejoin = stream_location(run_path(run, thread_id), modes)
    return _live(content(), EVENT_STREAM, run, thread_id, rejoin, cancels)


def modes_in(parameters: list[str]) -> list[str]:
    """Parse `stream_mode`, which may be repeated, separated by commas, or empty."""
    named = (mode.strip() for each in parameters for mode in each.split(","))
    return list(dict.fromkeys(filter(None, named)))


def position_of(last_event_id: str) -> Position:
    if last_event_id in ("", "-1", "-", "0"):
        return START
    if match := EVENT_ID.fullmatch(last_event_id):
        return int(match[1]), int(match[2])
    raise Invalid("Last-Event-ID must be the id of an event of this stream, or -1 for its start.")


def _live(
    content: AsyncIterator[bytes],
    content_type: str,
    run: RunRow,
    thread_id: str,
    rejoin: str,
    cancels: bool,
) -> LiveResponse:
    cancel = partial(postgres.until_it_answers, partial(cancel_run, run, Stop.INTERRUPT))
    headers = {"Content-Location": run_path(run, thread_id), "Location": rejoin}
    return LiveResponse(content, content_type, headers, on_disconnect=cancel if cancels else None)


def frames(events: Iterable[Event]) -> bytes:
    return b"".join(map(_frame, events)) or KEEP_ALIVE


def _frame(event: Event) -> bytes:
    event_id = b"id: %d-%d\n" % event.position if event.position else b""
    name = " ".join(event.name.splitlines()).encode()
    return b"event: %b\ndata: %b\n%b\n" % (name, event.data, event_id)


async def last_events(run: RunRow, thread_id: str) -> list[Event]:
    """Rebuild a run's last events from Postgres, if no worker sent them or Redis lost them."""
    events = [GAP] if run.attempt else []
    result, _ = await result_of(run, thread_id)
    if isinstance(result, dict) and "__error__" in result:
        events.append(Event("error", to_json(result["__error__"])))
    elif run.attempt:
        modes = reading.spec_of(run).stream_modes
        if "updates" in modes and isinstance(result, dict) and "__interrupt__" in result:
            asked = {"__interrupt__": result["__interrupt__"]}
            events.append(Event("updates", to_json_anyway(asked)))
        if "values" in modes:
            events.append(Event("values", to_json_anyway(result)))
    return events
