"""Executes a run's spec on a graph, such that a second attempt applies nothing twice."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple, cast

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt, InvalidUpdateError, is_invalid_resume
from langgraph.graph import END, START
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel
from langgraph.runtime import RunControl
from langgraph.types import Command
from pydantic import ValidationError

from consistency.approvals.gates import Gates
from consistency.approvals.open_questions import OpenQuestions
from consistency.base.connections import postgres
from consistency.base.errors import Conflict
from consistency.base.graph import Graph, without_validation
from consistency.base.langgraph_internals.error_texts import is_from_task
from consistency.base.langgraph_internals.names import (
    CONFIG_KEY_CHECKPOINTER,
    CONFIG_KEY_NODE_FINISHED,
    NULL_TASK_ID,
)
from consistency.base.run_context import run_context
from consistency.engine.dangling_tool_calls import with_open_calls_answered
from consistency.engine.durable_first import DurableFirst
from consistency.engine.ledger_hook import LedgerHook
from consistency.engine.pure_steps import PureStepBuffer
from consistency.engine.rejections import Rejections, UnheardRejection
from consistency.engine.stream_modes import RunStream
from consistency.engine.write_conflicts import with_writers_named
from consistency.queue.claims import Claim
from consistency.records.graph_schemas import GraphSchema
from consistency.records.question import Place
from consistency.records.runs.models import RunStatus
from consistency.records.runs.outcome import Outcome, failure_of
from consistency.records.runs.spec import RunSpec
from consistency.state.fork_point import store_fork_point
from consistency.state.thread_state import ThreadState
from consistency.storage.checkpoints.reader import address
from consistency.storage.checkpoints.saver import FencedSaver, finished_node
from consistency.storage.objects.errors import StoreUnavailable
from consistency.versions.migrate_thread import migrate_spec
from consistency.versions.unheard_rejections import may_go_unheard

REJECTION_WITH_COMMAND = (
    "The node may no longer ask this question, so a rejection ends the turn. "
    "Send it without an update or a goto."
)
PROGRESS = f"""
SELECT coalesce(bool_or(ns = '' AND source NOT IN ('update', 'fork')), false) AS has_stepped,
    coalesce(bool_or(ns = '' AND source = 'loop'), false) AS has_looped,
    coalesce(bool_or(source = 'update'), false) AS has_updated,
    max(ns) FILTER (WHERE source = 'fork') AS forked_ns,
    count(*) > 0 AS has_stored,
    EXISTS (
        SELECT FROM consistency_pendingwrite WHERE thread_id = %(thread)s AND ns = ''
            AND task_id = '{NULL_TASK_ID}' AND node = '' AND run_id = ANY(%(runs)s::text[])
    ) AS has_commanded,
    EXISTS (
        SELECT FROM consistency_pendingwrite WHERE thread_id = %(thread)s AND task_path <> ''
            AND node <> '{START}' AND run_id = ANY(%(runs)s::text[])
    ) OR EXISTS (
        SELECT FROM consistency_effectuse AS use JOIN consistency_run AS run ON run.id = use.run_id
        WHERE use.thread_id = %(thread)s AND run.run_id::text = ANY(%(runs)s::text[])
    ) AS has_run_nodes
FROM consistency_checkpoint
WHERE thread_id = %(thread)s AND run_id = ANY(%(runs)s::text[])
"""


class Progress(NamedTuple):
    """What the run has stored so far, also in earlier attempts and the runs that it retries."""

    has_stepped: bool = False
    # The input is in the state.
    has_looped: bool = False
    has_updated: bool = False
    forked_ns: str | None = None
    has_stored: bool = False
    has_commanded: bool = False
    has_run_nodes: bool = False


class Execution:
    def __init__(
        self,
        claim: Claim,
        spec: RunSpec,
        graph: Graph,
        schema: GraphSchema,
        config: RunnableConfig,
        stream: RunStream,
        control: RunControl,
    ) -> None:
        self.claim, self.spec, self.graph, self.schema = claim, spec, graph, schema
        self.stream, self.control = stream, control
        self.own_runs = [*spec.earlier_runs, str(claim.run_id)]
        self.is_repeat = claim.attempt > 1 or bool(spec.earlier_runs)
        self.state = ThreadState(graph, claim.thread, claim.thread_id)
        saver = self.saver = FencedSaver({claim.thread_id: claim.fence}, schema.id)
        self.gates = Gates(saver, claim.thread_id, self.own_runs)
        self.effects = LedgerHook(saver, claim, graph, schema)
        self.questions = OpenQuestions(saver, claim.thread_id, self.gates.entered)
        self.rejections = Rejections(self.effects.ledger, self.questions.asked_questions)
        saver.hooks = [self.gates, self.rejections, self.effects, self.questions]
        # No checkpoint may be skipped if the client can learn its id, as in these stream modes.
        shows_each_step = spec.interrupt_after or {"checkpoints", "debug"} & {*spec.stream_modes}
        if schema.has_pure_nodes and not shows_each_step:
            saver.buffer = buffer = PureStepBuffer(saver, schema)
            saver.hooks.append(buffer)
        own = {CONFIG_KEY_CHECKPOINTER: saver, CONFIG_KEY_NODE_FINISHED: finished_node.set}
        context = run_context(self.effects.ledger, self.questions.asked_questions)
        self.config = cast(
            RunnableConfig, {**config, "configurable": config["configurable"] | own | context}
        )
        if not isinstance(graph, CompiledStateGraph):
            self.config["callbacks"] = [DurableFirst(self.saver.settle)]

    async def run(self) -> Outcome:
        try:
            return await self._execute()
        except InvalidUpdateError as error:
            raise await with_writers_named(error, self.claim.thread) from None
        finally:
            # A sync effect may still be running, and a node may have caught an unknown outcome.
            await self.effects.ledger.wind_down()
            self.effects.ledger.check_storable()

    async def _execute(self) -> Outcome:
        done = await self._progress() if self.is_repeat else Progress()
        if not done.has_stepped:
            self.spec = await migrate_spec(self.spec, self.claim.thread, self.graph, self.schema)
        spec = self.spec
        if spec.fork and not done.has_stored:
            await store_fork_point(
                self.claim.fence, spec.fork, self.graph, self.schema, spec.supplied_fields
            )
        return await self._apply(done)

    async def _apply(self, done: Progress) -> Outcome:
        spec = self.spec
        answers = [
            answer
            for answer in spec.answers
            if not self.is_repeat or await self.questions.is_unused(answer)
        ]
        rejections = [answer["place"] for answer in answers if answer.get("is_no")]
        if spec.end_turn is not None or (rejections and done.has_updated):
            return await self._end_turn(done)
        if any([await self._may_go_unheard(place) for place in rejections]):
            if spec.steers:
                raise Conflict(REJECTION_WITH_COMMAND)
            return await self._end_turn(done)

        for gate in spec.passes:
            await self.gates.pass_gate(gate)
        if spec.input is not None and not done.has_stepped:
            return await self._stream(await self._new_turn(spec.input), is_new_turn=True)
        resume = {
            answer["place"].get("resume_id", answer["interrupt_id"]): answer["value"]
            for answer in answers
            if not answer["place"].get("is_withdrawn")
        }
        self.rejections.expect(answers)
        # Always resume by id, since LangGraph gives a bare answer to whichever question is next.
        command: Command[Any] = Command(resume=resume or None)
        if spec.steers and not (done.has_commanded or done.has_stepped):
            command = Command(resume=resume or None, update=spec.update, goto=spec.goto)
            self.effects.going_back.command = Command(update=spec.update, goto=spec.goto)
        try:
            return await self._stream(command if command != Command() else None)
        except UnheardRejection:
            # None of the node's writes were stored, and the nodes after it must not run.
            self.effects.ledger.failure = None
            self.rejections.expect([])
            return await self._end_turn(done)
        except Exception as error:
            if not is_invalid_resume(error):
                raise
            # The answer failed a pydantic validator, which only the node can apply, since it is not
            # in the JSON schema. LangGraph has dropped the answer, so the node asks again.
            asked_again = await self._stream(None)
            return replace(asked_again, status=RunStatus.ERROR, failure=failure_of(error))

    async def _may_go_unheard(self, place: Place) -> bool:
        asked_at = address(self.claim.thread_id, place["ns"], place["checkpoint_id"])
        step = await self.saver.find_step(asked_at)
        if step is None or place.get("is_withdrawn"):
            return True
        return await may_go_unheard(place, step, self.graph, self.schema)

    async def _end_turn(self, done: Progress) -> Outcome:
        if not done.has_updated:
            await self.gates.write_fields(self.config, self.spec.end_turn or {})
            await self._update(None, END)
        return await self._stored_outcome()

    async def is_request_at_fault(self, error: BaseException) -> bool:
        """Whether the graph raised this error because of the client's input or command.

        LangGraph stores those first. Unless they are discarded, every later run fails the same way.
        """
        has_begun = self.effects.has_run_nodes or self.effects.ledger.has_been_called
        is_transient = not isinstance(error, Exception) or isinstance(error, StoreUnavailable)
        if has_begun or is_transient or not (self.spec.steers or self.spec.input is not None):
            return False
        # A conditional edge from START is the author's code, whose failure may be temporary.
        if is_from_task(error) and not isinstance(error, ValidationError | InvalidUpdateError):
            return False
        return not (self.is_repeat and (await self._progress()).has_run_nodes)

    async def _progress(self) -> Progress:
        row = await postgres.fetch_one(PROGRESS, thread=self.claim.thread, runs=self.own_runs)
        return Progress(**row._asdict())

    async def _new_turn(self, new_input: Any) -> Any:
        if self.claim.is_at_rest and not self.spec.fork:
            return new_input
        snapshot, state_error = await self.state.current_with_error()
        thread = self.claim.thread
        repaired = await with_open_calls_answered(self.graph, thread, snapshot.values, new_input)
        # End the unfinished step first. Otherwise LangGraph would discard the writes of its
        # finished tasks, or raise over an invalid state before the input could repair it.
        if len(snapshot.next) < len(snapshot.tasks) or state_error:
            await self._update(None, END)
        return repaired

    async def _update(self, values: Any, as_node: str | None, ns: str = "") -> None:
        graph = without_validation(self.state.graph_at(ns))
        await graph.aupdate_state(self._edit_config(ns), values, as_node)

    def _edit_config(self, ns: str) -> RunnableConfig:
        # Without the run's id, or LangGraph would take the run's input as already applied.
        place = {"thread_id": self.claim.thread_id, "checkpoint_ns": ns}
        user = self.spec.config.get("configurable", {})
        return {"configurable": user | place | {CONFIG_KEY_CHECKPOINTER: self.saver}}

    async def _stream(self, graph_input: Any, *, is_new_turn: bool = False) -> Outcome:
        spec, graph = self.spec, self.graph
        gates, before = self._gates_after(is_new_turn), spec.interrupt_before
        if spec.steers and await self.gates.is_shut_after(self.config, gates.get("", ())):
            # The closed gate would stop the graph before the command is stored. Pause after that.
            gates[""], before = (), list(graph.nodes)
        self.gates.gates_after = gates
        try:
            await self.stream.run(
                graph,
                graph_input,
                self.config,
                context=spec.context,
                subgraphs=spec.stream_subgraphs,
                interrupt_before=before,
                interrupt_after=spec.interrupt_after,
                durability="sync",
                control=self.control,
            )
        except GraphInterrupt:
            self.stream.has_paused = True  # The checkpointer found a closed gate.
        except Exception:
            if self.saver.buffer:
                await self.saver.settle()  # The buffer may hold the last good step.
            raise
        finally:
            self.gates.gates_after = None
        await self.saver.settle()
        if self.stream.has_paused:
            return await self._stored_outcome()
        values = self.stream.values
        return Outcome(status=RunStatus.SUCCESS, questions=[], is_at_rest=True, values=values)

    async def _stored_outcome(self, *, subgraphs: bool = True) -> Outcome:
        """The outcome of a graph that has stopped, judged from its stored state."""
        snapshot = await self.state.current(subgraphs=subgraphs)
        outcome = Outcome(
            status=RunStatus.SUCCESS,
            questions=self.questions.waiting_in(snapshot),
            values=snapshot.values,
        )
        if outcome.questions:
            self.stream.hold_pause(self.graph, snapshot.values, outcome.interrupts)
        return outcome

    def _gates_after(self, is_new_turn: bool) -> dict[str, Collection[str]]:
        gates: dict[str, Collection[str]] = {
            path: subgraph.interrupt_after_nodes
            for path, subgraph in self.graph.get_subgraphs(recurse=True)
            if isinstance(subgraph, Pregel)
        }
        if not is_new_turn:
            gates[""] = self.spec.interrupt_after or self.graph.interrupt_after_nodes
        return gates
