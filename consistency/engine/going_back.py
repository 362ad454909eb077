"""Works out which effect calls a `goto`, an edit, a fork or a rollback has gone back over."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from langgraph.checkpoint.base import Checkpoint, CheckpointTuple
from langgraph.types import Command

from consistency.base.connections import postgres
from consistency.base.langgraph_internals.due_nodes import commanded, nodes_due
from consistency.base.langgraph_internals.names import TASKS, map_command
from consistency.effects import history
from consistency.effects.foreign_steps import is_foreign
from consistency.effects.places import Places
from consistency.effects.rewind import Rewind
from consistency.queue.claims import Claim
from consistency.records.runs.spec import RunSpec
from consistency.state.fork_point import path_to
from consistency.storage.checkpoints import queries
from consistency.storage.checkpoints.origins import nodes_before
from consistency.storage.encoding.steps import Step

# Read from the specs: a run that pauses before storing a step has no checkpoint to note it in.
SPECS_SINCE = """
SELECT fence, work_order FROM consistency_run
WHERE thread_id = %(thread)s AND fence >= %(fence)s AND stop <> 'rollback' AND attempt > 0
"""


class EditFacts(NamedTuple):
    as_node: str | None
    # The nodes that were due before the edit, and the fields whose values the edit changes.
    waiting: Collection[str]
    edited: Collection[str]


class GoingBack:
    def __init__(self, claim: Claim, places: Places) -> None:
        self.claim, self.places = claim, places
        # The execution sets these before it passes the command or the edit to the graph.
        self.command: Command[Any] | None = None
        self.edit: EditFacts | None = None
        self._has_read_root = False
        self._repeated: list[int] | None = None

    async def note_read(self, ns: str, head: CheckpointTuple | None) -> None:
        """Runs no SQL for a thread that has not gone back."""
        thread, rewind = self.claim.thread, self.places.rewind
        if ns and head and self._has_read_root:
            # An edit inside a subgraph stores nothing in the graph around it.
            inner = Rewind.stored_in(head.checkpoint, thread, self.places.turn)
            if inner:
                rewind = rewind.revisiting(inner.revisited, inner.edited).blinded(inner.is_blind)
        elif not ns and not self._has_read_root:
            self._has_read_root = True
            rewind = await self._at_start(head)
        else:
            return
        if rewind:
            self.places.rewind = rewind.without(await self._to_repeat())

    async def note_edit(self, ns: str, edited: Checkpoint) -> None:
        """An edit goes back if it makes other nodes due, unless `as_node` is a waiting node."""
        edit, self.edit = self.edit, None
        if edit is None or edit.as_node in edit.waiting:
            return
        newly_due = {*nodes_due(edited["channel_values"])} - {*edit.waiting}
        self.places.is_same_step = not newly_due
        if newly_due and (path := await self._path(ns)):
            writers = [edit.as_node] if edit.as_node else await nodes_before(path[-1])
            since = await history.calls_since_last_run(
                path, {*writers, *newly_due}, is_at_rest=not edit.waiting
            )
            rewind = self.places.rewind.revisiting(since.uses, edit.edited)
            self.places.rewind = rewind.blinded(since.is_blind)

    async def _at_start(self, head: CheckpointTuple | None) -> Rewind:
        thread = self.claim.thread
        rewind = Rewind.stored_in(head.checkpoint if head else {}, thread)
        if rewind.uses:
            # Another installation may have given an imported thread the same key as this one.
            rewind = rewind.blinded(await is_foreign((await queries.newest(thread, "", 1))[0]))
        if self.claim.has_rollbacks:
            undone = await history.rolled_back_calls(thread, await self._head_fence())
            rewind = rewind.undoing(undone) if undone else rewind
        return await self._after_goto(rewind, head) if head else rewind

    async def _after_goto(self, rewind: Rewind, head: CheckpointTuple) -> Rewind:
        writes = [*(head.pending_writes or ()), *map_command(self.command or Command())]
        given, waiting = commanded(writes), nodes_due(head.checkpoint["channel_values"])
        if not (targets := {*nodes_due(given)} - {*waiting}):
            return rewind
        path = await self._path("")
        since = await history.calls_since_last_run(path, targets, is_at_rest=not waiting)
        # Leave out the current step's calls, which the ledger still matches by position.
        under_way = {use.id for use in await history.calls_after(path)}
        sent = [send.arg for send in given.get(TASKS, ()) if isinstance(send.arg, Mapping)]
        edited = [name for each in (given, *sent) for name in each]
        return rewind.revisiting(since.uses - under_way, edited).blinded(since.is_blind)

    async def _to_repeat(self) -> list[int]:
        if self._repeated is None:
            thread, uses = self.claim.thread, []
            for run in await postgres.fetch(
                SPECS_SINCE, thread=thread, fence=await self._head_fence()
            ):
                if chosen := RunSpec.load(run.work_order).repeat_effects:
                    uses += await history.uses_of(thread, chosen, run.fence)
            self._repeated = uses
        return self._repeated

    async def _head_fence(self) -> int:
        heads = await queries.newest(self.claim.thread, "", 1)
        return heads[0].fence if heads else 0

    async def _path(self, ns: str) -> list[Step]:
        heads = await queries.newest(self.claim.thread, ns, 1)
        return await path_to(self.claim.thread, heads[0].record.checkpoint_id) if heads else []
