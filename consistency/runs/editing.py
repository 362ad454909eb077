"""Carrying out an order that edits a thread's state."""

from typing import Any

from langgraph.graph import END
from langgraph.types import StateUpdate

from consistency.approvals.actions import open_actions
from consistency.checkpoints import upkeep
from consistency.graph import node_path
from consistency.runs.execution import Execution, Progress
from consistency.runs.models import RunStatus
from consistency.runs.order import Edit
from consistency.runs.outcome import Outcome
from consistency.threads.fork_point import path_to


class EditExecution(Execution):
    async def has_spoilt_thread(self) -> bool:
        return True

    async def _apply(self, done: Progress) -> Outcome:
        edit = self.order.edit
        assert edit is not None
        if "supersteps" in edit:
            return await self._supersteps(edit["supersteps"])
        return await self._edit(edit, is_applied=done.has_updated)

    async def _edit(self, edit: Edit, *, is_applied: bool) -> Outcome:
        fork = self.order.fork
        ns = ((await self._progress()).forked_ns or "") if fork else edit.get("ns", "")
        # A fork leaves the open questions behind.
        waiting = [] if fork else [each.question for each in await open_actions(self.claim.thread)]
        if not is_applied:
            waiting_nodes = (await self.state.current(ns)).next
            self.saver.ledger.places.is_same_step = edit["as_node"] not in (*waiting_nodes, END)
            await self._update(edit["values"], edit["as_node"], ns)
        if fork and await self._is_after_gate(fork, ns):
            return await self._standing()
        if not waiting:
            return await self._edited()
        snapshot = await self.state.current(ns)
        askers = {each.nodes[0] for each in waiting if each.place and each.place["ns"] == ns}
        has_stepped = is_applied and (await self._progress()).has_stepped
        if snapshot.next and askers.issuperset(snapshot.next) and not has_stepped:
            # Only the nodes themselves can put their questions in terms of the new state.
            self.order.interrupt_after = "*"
            return await self._stream(None)
        return await self._standing()

    async def _supersteps(self, steps: list[list[tuple[Any, str]]]) -> Outcome:
        if self.is_repeat:
            await upkeep.delete_runs(self.claim.hold, self.own_runs)
        updates = [[StateUpdate(values, node) for values, node in step] for step in steps]
        await self.graph.abulk_update_state(self._edit_config(""), updates)
        return await self._edited()

    async def _edited(self) -> Outcome:
        snapshot = await self.state.current()
        return Outcome(
            status=RunStatus.SUCCESS,
            questions=[],
            is_at_rest=not snapshot.next,
            values=snapshot.values,
        )

    async def _is_after_gate(self, checkpoint_id: str, ns: str) -> bool:
        step = (await path_to(self.claim.thread, checkpoint_id))[-1]
        gates = self._gates_after(is_new_turn=False).get(node_path(ns), ())
        return await self.saver.follows_gate(step, gates)
