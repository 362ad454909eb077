"""Where Interlock differs from plain LangGraph on purpose: a method for each, with its reason."""

import contextlib
import copy
from dataclasses import replace

from langgraph.graph import END
from langgraph.types import Command, Interrupt

from consistency.base.graph import without_validation
from consistency.base.langgraph_internals.handled_errors import keep_handled_errors
from consistency.base.langgraph_internals.names import INTERRUPT, NULL_TASK_ID, map_command
from tests.generators.differential.graphs import DictState
from tests.generators.differential.plain import THREAD, PlainThread
from tests.generators.differential.plans import gates_in, graphs_in
from tests.generators.differential.reference_saver import ReferenceSaver
from tests.generators.differential.seen import Failed, Refused, Reply

# Or LangGraph itself would now and then skip a question that follows a handled error.
keep_handled_errors()


class ExpectedThread(PlainThread):
    """What Interlock should do."""

    saver_class = ReferenceSaver

    def __init__(self, plan, folder):
        super().__init__(plan, folder)
        self.can_retry = self.waits_at_gate = False
        # Questions from before an edit, and those asked because an answer to one did not count.
        self.carried, self.asked_anew = [], []
        # By checkpoint id.
        self.is_after_gate = {}
        self.has_inner_gates = any({"before", "after"} & {*each} for each in graphs_in(plan)[1:])

    async def send(self, command):
        if status := self.refusal(command):
            return Reply(Refused(status))
        command = self.naming_the_latest_checkpoint_is_no_fork(command)
        before, self.saver.has_run_nodes = self._save(), False
        command = await self.fork_starts_from_a_copy(command)
        reply = await super().send(command)
        if await self.must_leave_no_trace(command, reply):
            self._restore(before)
            if command.edit:
                return Reply(Refused(422))
            self.can_retry = False
            self.bad_input_shows_as_a_failure(command)
        else:
            self.can_retry = isinstance(reply.result, Failed)
            if not self.can_retry:
                self.waits_at_gate = self.status == "interrupted" and await self._has_silent_task()
        return reply

    async def run(self, command):
        await self.new_input_keeps_finished_work(command)
        if command.answers:
            await self.outdated_answers_do_not_count(command)
        reply = await super().run(command)
        if isinstance(reply.result, Failed):
            self.failed_run_asks_nothing(command)
            return reply
        return await self.result_is_the_stored_state(reply)

    async def invoke(self, command):
        self.saver.shut = await self.gates_that_stay_shut(command)
        try:
            return await super().invoke(command)
        finally:
            self.saver.shut = frozenset()

    async def edit(self, command):
        asked = self.asked
        reply = await super().edit(await self.edit_keeps_commands_updates(command))
        if reply.result is None and not await self.is_spoilt():
            await self.edit_leaves_a_thread_waiting(command)
            await self.edit_carries_questions_over(command, asked)
            self.asked_anew = []
        return reply

    def refusal(self, command):
        """LangGraph ignores these mistakes, so the caller would believe that it had been obeyed."""
        if not command.targets <= self.plan["nodes"].keys():
            return 422
        if not (command.edit or command.update or {}).keys() <= DictState.__annotations__.keys():
            return 422
        if command.answers and not command.answers.keys() <= set(self.questions):
            return 409
        if self.forks(command) and any(":" not in ns for ns in self._namespaces()):
            return 409  # A fork cannot turn back the memory of a subgraph with checkpointer=True.
        return None

    def naming_the_latest_checkpoint_is_no_fork(self, command):
        """Clients name it with every run, and a fork would run finished tasks again."""
        return command if self.forks(command) else replace(command, at=None)

    async def fork_starts_from_a_copy(self, command):
        """Of what the history shows. LangGraph would obey an earlier run's goto again."""
        if command.at is None:
            return command
        updates = self.saver.forget_goto(self.place(command))
        if not command.steers:
            return command
        # The new command is then stored beside the copy, as on any other latest checkpoint.
        copied = await self.graph.aupdate_state(self.place(command), None, "__copy__")
        await self.saver.aput_writes(copied, updates, NULL_TASK_ID)
        return replace(command, at=None)

    async def must_leave_no_trace(self, command, reply):
        """LangGraph stores a change that the graph cannot take, and then trips over it for ever."""
        if command.edit:
            return isinstance(reply.result, Refused) or await self.is_spoilt()
        is_change = command.input is not None or command.steers
        return is_change and isinstance(reply.result, Failed) and not self.saver.has_run_nodes

    def bad_input_shows_as_a_failure(self, command):
        """A caller that did not wait for the run would otherwise never hear of it."""
        if command.input is not None and self.status == "idle":
            self.status = "error"

    async def new_input_keeps_finished_work(self, command):
        """LangGraph discards what the finished tasks of an unfinished step wrote."""
        now = self.snapshot
        if command.input is not None and command.at is None and len(now.next) < len(now.tasks):
            await self.graph.aupdate_state(self.config, None, END)

    async def gates_that_stay_shut(self, command):
        """Only going on at a gate that was shown passes it. In LangGraph any resuming run does."""
        if not command.resumes or not self.has_inner_gates:
            return frozenset()
        is_outer_gate = not _has_begun(self.snapshot) and await self._is_gated(self.snapshot)
        passes = self.status == "interrupted" and not command.answers and not is_outer_gate
        shown = {*map(_id_of, _subgraphs_in(self.snapshot))} if passes else set()
        shut = set()
        for ns in self._namespaces():
            place = {"configurable": {"thread_id": THREAD, "checkpoint_ns": ns}}
            inner = await self.graph.aget_state(place, subgraphs=True)
            is_due = inner.next or _id_of(self.snapshot) in inner.metadata["parents"].values()
            if is_due and not _has_begun(inner) and await self._is_gated(inner):
                shut.add(_id_of(inner))
        return shut - shown

    async def stops_first_at_gate(self, command):
        """Likewise in the root graph, where the client has to go on once more to catch up."""
        if not (command.resumes and self.steps) or self.refusal(command):
            return False
        forks = self.forks(command)
        if not forks and (self.status == "interrupted" or _has_begun(self.snapshot)):
            return False
        start = self.steps[command.at] if forks else self.snapshot
        due = await self._due_after(command, start, forks) if command.goto else start.next
        is_before = not {*due}.isdisjoint(self.plan.get("before", ()))
        return is_before or (due and self.is_after_gate[_id_of(start)])

    async def _due_after(self, command, start, forks):
        before = self._save()
        if forks:
            self.saver.forget_goto(start.config)
        earlier = (await self.saver.aget_tuple(start.config)).pending_writes
        goto = map_command(Command(goto=self._input(command).goto))
        writes = [each[1:] for each in (*earlier, *goto) if each[0] == NULL_TASK_ID]
        await self.saver.aput_writes(start.config, writes, NULL_TASK_ID)
        try:
            with self.saver.showing(self.graph):
                return (await without_validation(self.graph).aget_state(start.config)).next
        finally:
            self._restore(before)

    def failed_run_asks_nothing(self, command):
        """Its thread needs a retry first. Questions that it was not sent to answer stay open."""
        is_same_step = command.resumes and not command.steers and command.at is None
        answered = command.answers or {}
        self.asked = [each for each in self.asked if is_same_step and each.value not in answered]
        self.waits_at_gate &= is_same_step and bool(answered)
        if self.asked or self.waits_at_gate:
            self.status = "interrupted"

    async def edit_keeps_commands_updates(self, command):
        """LangGraph shows those as part of the state, and then drops them."""
        found = await self.saver.aget_tuple(self.place(command))
        kept = [
            (name, value)
            for task, name, value in found.pending_writes
            if task == NULL_TASK_ID
            and (name == "log" or name in {"amount", "laps"} - {*command.edit})
        ]
        return (
            replace(command, edit=Command(update=[*kept, *command.edit.items()]))
            if kept
            else command
        )

    async def edit_leaves_a_thread_waiting(self, command):
        """Or an edit would take a paused thread out of the inbox. LangGraph has no status."""
        is_fork = command.at is not None
        was_waiting = (
            self.is_after_gate[_id_of(self.steps[command.at])]
            if is_fork
            else self.status == "interrupted"
        )
        self.status = "interrupted" if was_waiting and (await self.current()).next else "idle"

    async def edit_carries_questions_over(self, command, asked):
        """An edit runs no node, so a node's first question stays open as it was worded.

        LangGraph shows no question after an edit, but takes an answer to the one that will come.
        """
        if command.at is not None:
            return
        now = await self.current()
        if command.inside:
            now = next(task.state for task in now.tasks if task.name == command.inside)
            self.asked = [each for each in asked if not each.value.startswith(command.inside)]
        if await self._is_gated(now):
            return
        ns = now.config["configurable"]["checkpoint_ns"]
        for task in now.tasks:
            own = [each.value for each in asked if each.value.startswith(f"{task.name} asks")]
            if len(own) == now.next.count(task.name) == 1 and self._is_first(own[0]):
                task_ns = f"{ns}|{task.name}:{task.id}".lstrip("|")
                self.asked.append(question := Interrupt.from_ns(own[0], task_ns))
                self.carried.append(question)
                await self.saver.aput_writes(now.config, [(INTERRUPT, [question])], task.id)

    async def outdated_answers_do_not_count(self, command):
        """An answer by id to a question from before an edit holds if the node asks the same."""
        named = [e.value for e in self.asked if e in self.carried and e.value in command.answers]
        if command.is_bare or not named:
            return
        before, self.asked = self._save(), []
        with contextlib.suppress(Exception):
            await self.invoke(command)
        self._restore(before)
        self.saver.has_run_nodes = False
        would_ask = {entry.replace(" saw ", " asks 1 on ") for entry in self.journal.take()}
        askers = tuple(f"{each.split()[0]} " for each in named if each not in would_ask)
        self.asked_anew += [each for each in would_ask if each.startswith(askers)]
        self.asked = [e for e in self.asked if e.value in would_ask or e.value not in named]

    async def result_is_the_stored_state(self, reply):
        """LangGraph adds what an error handler wrote in a paused step, though it will run again."""
        now = await self.current()
        # It returns nothing at all if no field has been written yet.
        is_off = not reply.result or any(task.error for task in now.tasks)
        return reply._replace(result=now.values) if is_off else reply

    async def current(self):
        """LangGraph's snapshot leaves out a client's goto, and shows a handled error as unfinished.

        If finished tasks' writes clash, it raises. Interlock shows the state before them.
        """
        with self.saver.showing(self.graph):
            try:
                return await super().current()
            except Exception:
                head = await self.saver.aget_tuple(self.config)
                return await self.graph.aget_state(head.config, subgraphs=True)

    async def is_spoilt(self):
        """Whether the next nodes cannot be given the state. LangGraph cannot even show it then."""
        try:
            await self.current()
        except Exception:
            return True
        return False

    def forks(self, command):
        return command.at is not None and self.steps[command.at].config != self.history[0].config

    async def look(self):
        seen = await super().look()
        for step in self.history:
            # At once, since a fork may forget the goto that led to it.
            if _id_of(step) not in self.is_after_gate:
                self.is_after_gate[_id_of(step)] = await self._follows_gate(step)
        return seen

    async def _is_gated(self, snapshot):
        is_before = not gates_in(self.plan, "before").isdisjoint(snapshot.next)
        return is_before or await self._follows_gate(snapshot)

    async def _follows_gate(self, snapshot):
        gates = gates_in(self.plan, "after")
        if not (gates and snapshot.metadata) or snapshot.metadata["source"] != "loop":
            return False
        with self.saver.showing(self.graph):
            parent = await self.graph.aget_state(snapshot.parent_config)
        return not gates.isdisjoint(parent.next)

    def _is_first(self, question):
        return " asks 1 " in question and question not in self.asked_anew

    async def _has_silent_task(self):
        """Whether some unfinished task has asked nothing."""
        return len(list(_unfinished_leaves(await self.current()))) > len(self.asked)

    def _namespaces(self):
        return [ns for ns, stored in self.saver.storage[THREAD].items() if ns and stored]

    def _save(self):
        stored = copy.deepcopy((self.saver.storage, self.saver.writes, self.saver.blobs))
        return stored, self.status, self.asked, self.waits_at_gate

    def _restore(self, saved):
        stored, self.status, self.asked, self.waits_at_gate = saved
        self.saver.storage, self.saver.writes, self.saver.blobs = stored


def _subgraphs_in(snapshot):
    for task in snapshot.tasks:
        if _has_state(task) and task.result is None:
            yield task.state
            yield from _subgraphs_in(task.state)


def _unfinished_leaves(snapshot):
    for task in snapshot.tasks:
        if task.result is None:
            inner = list(_unfinished_leaves(task.state)) if _has_state(task) else []
            yield from inner or [task]


def _has_begun(snapshot):
    return any(
        task.interrupts
        or task.error
        or task.result is not None
        or (_has_state(task) and _id_of(snapshot) in task.state.metadata["parents"].values())
        for task in snapshot.tasks
    )


def _has_state(task):
    return bool(task.state and task.state.created_at)


def _id_of(snapshot):
    return snapshot.config["configurable"]["checkpoint_id"]
