"""Repairing a quarantined thread: its stored values are corrected, and then it is migrated.

The correction and the migration commit together or not at all. No node runs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from django.utils.crypto import salted_hmac

from consistency.approvals import actions
from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Invalid, NotFound, Stale
from consistency.base.langgraph_internals.names import RESUME
from consistency.base.values.errors import UnreadableValue
from consistency.records.audit import log
from consistency.records.graph_schemas import GraphSchema, record_schema
from consistency.records.question import Answer, Question
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.searchable import searchable_state
from consistency.schemas.errors import StateMismatch
from consistency.storage.encoding.blobs import BlobSplitter
from consistency.storage.encoding.records import UnstorableField
from consistency.versions import rewrite
from consistency.versions.backfill import require_worker
from consistency.versions.correctable import CorrectableValue, held_in, with_replaced
from consistency.versions.decoded_step import DecodedStep
from consistency.versions.live_checkpoints import open_live_checkpoints
from consistency.versions.operations import MISSING
from consistency.versions.plan import plan_for
from consistency.versions.rewrite import Contents, Rewrite
from consistency.versions.stored import StoredThread, load_threads
from consistency.versions.sweep import Code, graph_for

LOCK = """
SELECT EXISTS (
    SELECT FROM consistency_quarantine WHERE thread_id = thread.id
) AS is_quarantined, fence IS NOT NULL OR EXISTS (
    -- A queued answer was given for the uncorrected values, so it makes the thread busy.
    SELECT FROM consistency_run WHERE thread_id = thread.id AND priority > 0 AND finished_at IS NULL
) AS is_busy
FROM consistency_thread AS thread WHERE id = %(thread)s FOR NO KEY UPDATE
"""
HAS_CHANGED = "The thread has changed since you opened this page. Look at it again."

Changes = list[tuple[CorrectableValue, Any]]


@dataclass(frozen=True)
class Examined:
    stored: StoredThread
    # The schema of the deployed code.
    schema: GraphSchema
    stages: list[DecodedStep]
    values: list[CorrectableValue]

    @property
    def fingerprint(self) -> str:
        """A digest of all stored values. It is an HMAC, so it does not help to guess a secret."""
        rows = [(each.step.record, [write for write, _ in each.writes]) for each in self.stages]
        return salted_hmac(__name__, repr([self.stored.row.shape_id, rows])).hexdigest()


async def examine(code: Code, thread: int) -> Examined:
    found = await load_threads([thread])
    if not found or not (head := found[0].head):
        raise NotFound("That thread has no stored state.")
    row = found[0].row
    async with graph_for(code, row) as graph:
        schema = code.schema_of(graph)
        try:
            stages = (await open_live_checkpoints(head, row.namespaces, graph, schema)).before
        except (StateMismatch, UnreadableValue) as error:
            raise Conflict(f"Correcting values cannot repair this thread. {error}") from error
    return Examined(found[0], schema, stages, [each for s in stages for each in held_in(s)])


async def correct(
    code: Code, seen: Examined, values: Mapping[int, Any], *, by: str, reason: str
) -> None:
    """`values` maps an index in `seen.values` to the new value. `MISSING` removes the value."""
    row, changes = seen.stored.row, [(seen.values[number], new) for number, new in values.items()]
    try:
        correction = Rewrite(row.id, row.stamp, _corrected(seen, changes))
    except UnstorableField as error:
        raise Invalid(f"That cannot be stored. In {error}") from error
    await require_worker(code, seen.schema)
    await record_schema(seen.schema)
    async with graph_for(code, row) as graph:
        is_same_code = code.schema_of(graph) == seen.schema  # Too slow for a transaction.
        async with postgres.transaction():
            locked = await postgres.fetch_one(LOCK, thread=row.id)
            if locked and locked.is_busy:
                raise Conflict("A run is using the thread. Try again when it has ended.")
            is_as_seen = locked and locked.is_quarantined and is_same_code
            if not (is_as_seen and await rewrite.apply([correction])):
                raise Stale(HAS_CHANGED)
            await _reopen_actions(row.id, changes, by)
            (stored,) = await load_threads([row.id])
            try:
                await rewrite.apply([await plan_for(stored, graph, seen.schema)])
            except StateMismatch as error:
                raise Invalid(f"The thread still would not fit. {error}") from error
            await _audit(seen, changes, by, reason)


def _corrected(seen: Examined, changes: Changes) -> Contents:
    root = seen.stages[0]
    state = root.state | {
        held.channel: value
        for held, value in changes
        if held.stage is root and held.is_field and not held.write
    }
    searchable = searchable_state({k: v for k, v in state.items() if v is not MISSING})
    contents = Contents(seen.stored.row.shape_id, searchable)
    for decoded in seen.stages:
        own = [(held, value) for held, value in changes if held.stage is decoded]
        splitter = BlobSplitter(set(decoded.blobs))
        record, writes = with_replaced(decoded, own, splitter)
        # Drop the nodes' stored answers, which were given for the uncorrected values.
        writes = [write for write in writes if write.channel != RESUME]
        contents.add_step(decoded.ns, record, decoded.step.shape, writes)
        contents.add_blobs(splitter)
    for run in seen.stored.runs:
        # Also withdraw the answers that a retry of the last run would deliver again.
        if run.id == seen.stored.row.last_run and (spec := RunSpec.load(run.work_order)).answers:
            spec = replace(spec, answers=list(map(_withdrawn, spec.answers)))
            contents.orders.append({"id": run.id, "work_order": spec.dump()})
    return contents


def _withdrawn(answer: Answer) -> Answer:
    return {**answer, "place": answer["place"] | {"is_withdrawn": True}}


async def _reopen_actions(thread: int, changes: Changes, by: str) -> None:
    """Replace each open action with a new one that has no approvals, edit or claim."""
    if waiting := await actions.open_actions(thread):
        questions = [_after_correction(each.question, changes) for each in waiting]
        await actions.replace_actions(waiting, questions, by)


def _after_correction(question: Question, changes: Changes) -> Question:
    if gate := question.gate:
        for held, value in changes:
            if (held.stage.ns, held.channel, held.write) == (gate["ns"], "pending_action", None):
                return replace(question, value=None if value is MISSING else value)
    if not (place := question.place):
        return question
    place = place | {"is_before_edit": True}
    # Only the node can rebuild its question from the corrected values, so an answer counts only if
    # the node asks exactly the same again. If it must first repeat earlier questions, none counts.
    if place["answered"] or not (address := place.get("address")):
        return replace(question, place=place | {"is_withdrawn": True})
    return replace(question, place=place | {"address": address | {"asker": address["exact"]}})


async def _audit(seen: Examined, changes: Changes, by: str, reason: str) -> None:
    thread, entries = seen.stored.row.id, []
    for held, value in changes:
        # Each value is stored under its field's name, by which the admin recognises secrets.
        sides = {"before": held.value, "after": value}
        named = {side: {} if v is MISSING else {held.name: v} for side, v in sides.items()}
        entries.append({"place": held.place, **named})
    detail = {"changes": entries, "version": seen.schema.version, "comment": reason}
    await log.record(by, "state.corrected", f"state {thread}", thread=thread, **detail)
