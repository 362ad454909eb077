"""Carrying out an order that edits a thread's state. It runs edges and reducers, and no node."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from langgraph.types import StateSnapshot, StateUpdate

from consistency.approvals.actions import open_actions
from consistency.approvals.question import Place, Question
from consistency.checkpoints import upkeep
from consistency.effects.intents import matches_recorded
from consistency.graph import node_path
from consistency.langgraph_private import interrupt_id_of
from consistency.runs.execution import Execution, Progress
from consistency.runs.going_back import EditFacts
from consistency.runs.models import RunStatus
from consistency.runs.order import Edit
from consistency.runs.outcome import Outcome
from consistency.threads.fork_point import path_to


class EditExecution(Execution):
    async def is_order_at_fault(self, error: BaseException) -> bool:
        return True

    async def _carry_out(self) -> Outcome:
        if self.is_repeat:
            # What the edit changed can be told only from the state before it.
            await upkeep.delete_runs(self.claim.hold, self.own_runs)
        return await super()._carry_out()

    async def _apply(self, done: Progress) -> Outcome:
        edit = self.order.edit
        assert edit is not None
        if "supersteps" not in edit:
            return await self._edit(edit)
        steps = [
            [StateUpdate(values, node) for values, node in each] for each in edit["supersteps"]
        ]
        await self.graph.abulk_update_state(self._edit_config(""), steps)
        await self._check_runnable("")
        return await self._edited()

    async def _edit(self, edit: Edit) -> Outcome:
        fork = self.order.fork
        ns = ((await self._progress()).forked_ns or "") if fork else edit.get("ns", "")
        # A fork leaves the open questions behind.
        waiting = [] if fork else [each.question for each in await open_actions(self.claim.thread)]
        before, was_runnable = await self.state.current(ns), await self._is_runnable(ns)
        if ns:
            await self.saver.aget_tuple(self._edit_config(""))  # The ledger needs the turn.
        edited = _changed(edit["values"], before.values)
        self.saver.going_back.edit = EditFacts(edit["as_node"], before.next, edited)
        await self._update(edit["values"], edit["as_node"], ns)
        if was_runnable:
            # A spoilt state may take several edits to repair.
            await self._check_runnable(ns)
        if fork and await self._is_after_gate(fork, ns):
            return await self._standing()
        if not waiting:
            return await self._edited()
        after = await self.state.current(ns)
        # A stored question shows that its step has begun, which would open the step's gates.
        for question in [] if await self._is_gated(after, ns) else _carried(waiting, ns, after):
            await self.saver.carry_over(question)
        return await self._standing()

    async def _edited(self) -> Outcome:
        snapshot = await self.state.current()
        return Outcome(
            status=RunStatus.SUCCESS,
            questions=[],
            is_at_rest=not snapshot.next,
            values=snapshot.values,
        )

    async def _is_gated(self, snapshot: StateSnapshot, ns: str) -> bool:
        before = (not ns and self.order.interrupt_before) or ()
        gates = {*before, *self.state.graph_at(ns).interrupt_before_nodes}
        checkpoint_id = snapshot.config["configurable"]["checkpoint_id"]
        return bool(gates & {"*", *snapshot.next}) or await self._is_after_gate(checkpoint_id, ns)

    async def _is_after_gate(self, checkpoint_id: str, ns: str) -> bool:
        step = (await path_to(self.claim.thread, checkpoint_id))[-1]
        gates = self._gates_after(is_new_turn=False).get(node_path(ns), ())
        return await self.saver.follows_gate(step, gates)


def _changed(given: Any, values: Any) -> list[str]:
    if not (isinstance(given, Mapping) and isinstance(values, Mapping)):
        return []
    return [name for name, new in given.items() if not matches_recorded(new, values.get(name))]


def _carried(waiting: list[Question], ns: str, after: StateSnapshot) -> list[Question]:
    """Each question whose node is still due and will ask it first, as that node's new task's.

    Only running the node would tell what it asks now, so the question is marked as being from
    before the edit. Any other due node waits as at a gate, and asks once that is passed.
    """
    asked, due = Counter(node for each in waiting for node in each.nodes), Counter(after.next)
    carried = []
    for task in after.tasks:
        for question in waiting if asked[task.name] == due[task.name] == 1 else ():
            old = question.place
            if old and question.nodes == [task.name] and old["ns"] == ns and not old["answered"]:
                checkpoint_id = after.config["configurable"]["checkpoint_id"]
                place = Place(ns=ns, checkpoint_id=checkpoint_id, task_id=task.id, answered=0)
                place["is_before_edit"] = True
                if "address" in old:
                    place["address"] = old["address"]
                task_ns = "|".join(filter(None, [ns, f"{task.name}:{task.id}"]))
                new_id = interrupt_id_of(task_ns, 0)
                carried.append(replace(question, interrupt_id=new_id, place=place))
    return carried
