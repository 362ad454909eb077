"""Executes a run that edits a thread's state. Edges and reducers run, but no node does."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from langgraph.channels import LastValue
from langgraph.types import Command, StateSnapshot, StateUpdate

from consistency.approvals.actions import open_actions
from consistency.approvals.gates import follows_gate
from consistency.base.graph import node_path
from consistency.base.langgraph_internals.due_nodes import is_update
from consistency.base.langgraph_internals.names import interrupt_id_of
from consistency.base.langgraph_internals.namespaces import is_within, task_namespace
from consistency.effects.intents import matches_recorded
from consistency.engine.execution import Execution, Progress
from consistency.engine.going_back import EditFacts
from consistency.records.question import Place, Question
from consistency.records.runs.models import RunStatus
from consistency.records.runs.outcome import Outcome
from consistency.records.runs.spec import Edit
from consistency.state.fork_point import path_to
from consistency.storage.checkpoints import deleting


class EditExecution(Execution):
    async def is_request_at_fault(self, error: BaseException) -> bool:
        return True

    async def _execute(self) -> Outcome:
        if self.is_repeat:
            # Undo the earlier attempt: finding what the edit changes takes the state before it.
            await deleting.delete_runs(self.claim.fence, self.own_runs)
        return await super()._execute()

    async def _apply(self, done: Progress) -> Outcome:
        edit = self.spec.edit
        assert edit is not None
        if "supersteps" not in edit:
            return await self._edit(edit)
        steps = [
            [StateUpdate(values, node) for values, node in each] for each in edit["supersteps"]
        ]
        await self.graph.abulk_update_state(self._edit_config(""), steps)
        after, error = await self.state.current_with_error()
        if error:
            raise error
        return _edited(after)

    async def _edit(self, edit: Edit) -> Outcome:
        fork = self.spec.fork
        ns = ((await self._progress()).forked_ns or "") if fork else edit.get("ns", "")
        # A fork does not inherit the open questions.
        waiting = [] if fork else [each.question for each in await open_actions(self.claim.thread)]
        before, earlier_error = await self.state.current_with_error(ns)
        if ns:
            await self.saver.aget_tuple(self._edit_config(""))  # This tells the ledger the turn.
        edited = _changed(edit["values"], before.values)
        self.effects.going_back.edit = EditFacts(edit["as_node"], before.next, edited)
        values = await self._with_pending_updates(edit["values"], ns)
        await self._update(values, edit["as_node"], ns)
        after, error = await self.state.current_with_error(ns)
        # A state that was invalid already may take several edits to repair.
        if error and not earlier_error:
            raise error
        if fork and await self._is_after_gate(fork, ns):
            return await self._stored_outcome()
        if not waiting:
            return _edited(await self.state.current() if ns else after)
        # Do not store a question at a gate: it would mark the step as begun, and so open the gate.
        is_gated = await self._is_gated(after, ns)
        for question in [] if is_gated else _surviving_questions(waiting, before, after):
            await self.questions.carry_over(question)
        if ns:
            for question in waiting:
                if question.place and not is_within(question.place["ns"], ns):
                    self.questions.leave_open(question)
            await self.questions.copy_to_parents(await self.state.current(subgraphs=True))
        return await self._stored_outcome(subgraphs=bool(ns) or not is_gated)

    async def _with_pending_updates(self, values: Any, ns: str) -> Any:
        """Add a command's pending updates to the edit's values, since LangGraph would drop them."""
        head = await self.state.reader.aget_tuple(self._edit_config(ns))
        writes = (head and head.pending_writes) or ()
        updates = [(name, value) for task, name, value in writes if is_update(task, name)]
        if not updates or not isinstance(values, Mapping | None):
            return values
        given, channels = values or {}, self.state.graph_at(ns).channels
        # A field without a reducer accepts only one write in a step.
        replaced = {name for name in given if isinstance(channels.get(name), LastValue)}
        kept = [each for each in updates if each[0] not in replaced]
        return Command(update=[*kept, *given.items()])

    async def _is_gated(self, snapshot: StateSnapshot, ns: str) -> bool:
        before = (not ns and self.spec.interrupt_before) or ()
        gates = {*before, *self.state.graph_at(ns).interrupt_before_nodes}
        checkpoint_id = snapshot.config["configurable"]["checkpoint_id"]
        return bool(gates & {"*", *snapshot.next}) or await self._is_after_gate(checkpoint_id, ns)

    async def _is_after_gate(self, checkpoint_id: str, ns: str) -> bool:
        step = (await path_to(self.claim.thread, checkpoint_id))[-1]
        gates = self._gates_after(is_new_turn=False).get(node_path(ns), ())
        return await follows_gate(step, gates)


def _edited(root: StateSnapshot) -> Outcome:
    return Outcome(
        status=RunStatus.SUCCESS, questions=[], is_at_rest=not root.next, values=root.values
    )


def _changed(given: Any, values: Any) -> list[str]:
    if not (isinstance(given, Mapping) and isinstance(values, Mapping)):
        return []
    return [name for name, new in given.items() if not matches_recorded(new, values.get(name))]


def _surviving_questions(
    waiting: list[Question], before: StateSnapshot, after: StateSnapshot
) -> list[Question]:
    """The open questions that survive an edit, each moved to its node's new task.

    A question survives if its node is still due and will ask it first. Only running the node would
    tell what it asks now, so the question is marked as asked before the edit. Any other due node
    waits as if at a gate, and asks once that gate is passed.
    """
    asked, due = Counter(node for each in waiting for node in each.nodes), Counter(after.next)
    # Error handlers are not in `tasks`. The failed node restarts, and may ask something else first.
    askers = {task.id: task.name for task in before.tasks}
    carried = []
    for task in after.tasks:
        for question in waiting if asked[task.name] == due[task.name] == 1 else ():
            old = question.place
            if old and askers.get(old["task_id"]) == task.name and not old["answered"]:
                ns, checkpoint_id = old["ns"], after.config["configurable"]["checkpoint_id"]
                place = Place(ns=ns, checkpoint_id=checkpoint_id, task_id=task.id, answered=0)
                place["is_before_edit"] = True
                if "address" in old:
                    place["address"] = old["address"]
                new_id = interrupt_id_of(task_namespace(ns, task.name, task.id), 0)
                carried.append(replace(question, interrupt_id=new_id, place=place))
    return carried
