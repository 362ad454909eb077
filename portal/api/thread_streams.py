"""The stream of a whole thread: its runs one after another, for as long as the client listens."""

import contextlib
import logging
from collections.abc import AsyncIterator, Collection
from functools import partial
from typing import Any

from ninja import Query, Router

from consistency.base.connections import postgres
from consistency.base.errors import Invalid, NotFound
from consistency.base.values.jsonform import to_json_anyway
from consistency.queue.follow import GAP, START, Event, Position, follow, until_ended
from consistency.queue.follow_thread import DONE, ThreadRuns, starting_point
from consistency.records.runs.rows import RunRow, run_by_key
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.rows import ThreadRow, find_thread
from portal import reading
from portal.api import following
from portal.api.handler import ApiRequest
from portal.api.responses import EVENT_STREAM, LiveResponse
from portal.protocol import replies, results
from portal.protocol.sent_questions import SentQuestions

logger = logging.getLogger(__name__)
router = Router(tags=["Threads"])

MODES = ("run_modes", "lifecycle", "state_update")
UNKNOWN_ID = Event("gap", b'{"reason":"unknown_id"}')


@router.get("/threads/{thread_id}/stream")
async def join_thread_stream(
    request: ApiRequest,
    thread_id: str,
    stream_mode: Query[list[str]] = [],  # noqa: B006
    stream_modes: Query[list[str]] = [],  # noqa: B006
) -> LiveResponse:
    """Follow the run in progress and all later ones, or carry on from `Last-Event-ID`."""
    modes = following.modes_in([*stream_mode, *stream_modes]) or ["run_modes"]
    if unknown := set(modes) - set(MODES):
        raise Invalid(f"stream_mode: {min(unknown)!r} is not one of: {', '.join(MODES)}.")
    last_id = request.META.get("HTTP_LAST_EVENT_ID")
    asked = following.position_of(last_id) if last_id else None
    asked = (0, DONE) if asked == START else asked
    thread = await find_thread(request.principal, thread_id)
    after = await starting_point(thread.id, asked)
    opening = [] if asked in (None, after) else [UNKNOWN_ID]
    location = following.stream_location(following.thread_path(thread_id), modes)
    content = ThreadStream(thread, modes, after).frames(opening)
    return LiveResponse(content, EVENT_STREAM, {"Location": location})


class ThreadStream:
    def __init__(self, thread: ThreadRow, modes: Collection[str], after: Position) -> None:
        self.thread_id, self.modes = thread.thread_id, modes
        self.runs = ThreadRuns(thread.id, after)

    async def frames(self, opening: list[Event]) -> AsyncIterator[bytes]:
        # Send an event id at once, so that a client that is cut off before any event misses none.
        yield self._with_event_id(opening, self.runs.after)
        async for found in self.runs:
            if found is None:
                yield following.KEEP_ALIVE
                continue
            async for part in self._frames_of(*found):
                yield part
        yield following.frames([following.DELETED])

    async def _frames_of(self, run: RunRow, is_over: bool) -> AsyncIterator[bytes]:
        fence, number = self.runs.after
        spec = reading.spec_of(run)
        sent = SentQuestions(run, spec)
        # The client had come part of the way through a run that has since been deleted.
        has_lost_run = 0 < number < DONE and run.attempt == 1 and run.fence != fence
        if number == DONE or has_lost_run:
            yield self._with_event_id(
                [GAP] * has_lost_run + self._beginning(run, spec), (fence + 1, 0)
            )

        wants_events, has_heard_end = "run_modes" in self.modes and not run.is_edit, False
        if wants_events:
            async for events in follow(run.run_id, self.runs.after, is_over=is_over):
                has_heard_end = bool(events) and events[-1].name == "end"
                await sent.note_events(events)
                yield following.frames(e for e in events if e.name not in ("metadata", "end"))
        elif not run.finished_at:
            with contextlib.suppress(NotFound):  # The stream's last event says so.
                async for ended in until_ended(run):
                    if ended is None:
                        yield following.KEEP_ALIVE

        try:
            run = await postgres.until_it_answers(partial(run_by_key, run.id))
        except NotFound:
            return
        events = []
        if wants_events and not has_heard_end:
            events = await following.last_events(run, self.thread_id)
        events += await self._ending(run)
        await sent.note_events(events, ends_run=bool(events))
        yield self._with_event_id(events, (run.fence or fence, DONE))

    def _shows(self, run: RunRow) -> bool:
        """To clients a state edit is not a run."""
        return not run.is_edit and ("lifecycle" in self.modes or "run_modes" in self.modes)

    def _beginning(self, run: RunRow, spec: RunSpec) -> list[Event]:
        if not self._shows(run):
            return []
        events = [_event("metadata", run_id=run.run_id, attempt=run.attempt)]
        answered = [answer["interrupt_id"] for answer in spec.answers]
        if answered and "lifecycle" in self.modes:
            events.append(_event("interrupts", run_id=run.run_id, answered=answered))
        return events

    async def _ending(self, run: RunRow) -> list[Event]:
        events = [await self._state_after(run)] if "state_update" in self.modes else []
        if self._shows(run):
            ended = {"status": "run_done", "run_status": results.status_of(run)}
            events.append(_event("metadata", run_id=run.run_id, **ended))
        return events

    async def _state_after(self, run: RunRow) -> Event:
        try:
            async with reading.state_after(run, self.thread_id) as after:
                snapshot = await postgres.until_it_answers(after.current)
                state = replies.state_json(snapshot, after.graph)
                return _event("state_update", thread_id=self.thread_id, state=state)
        except Exception:
            logger.exception("Could not read the state after run %s.", run.run_id)
            return _event("gap", reason="unsendable", mode="state_update")

    def _with_event_id(self, events: list[Event], position: Position) -> bytes:
        """Put the event id on the last event, so that a client that resumes from it has had all."""
        self.runs.after = position
        if not events:
            return b"id: %d-%d\n\n" % position
        return following.frames([*events[:-1], events[-1]._replace(position=position)])


def _event(name: str, **data: Any) -> Event:
    return Event(name, to_json_anyway(data))
