"""A thread in memory, on which a graph's effects are protected as they are on a worker."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.graph import StateGraph
from langgraph.types import Command

from consistency.approvals.addressing import AskedQuestions, addressed
from consistency.approvals.kinds import kind_of
from consistency.base import payloads
from consistency.base.connections.loops import LoopThread
from consistency.base.langgraph_internals.names import CONFIG_KEY_CHECKPOINTER
from consistency.base.run_context import run_context
from consistency.base.values.jsonform import to_plain
from consistency.base.values.trust import trust
from consistency.effects.errors import OutcomeUnknown
from consistency.effects.ledger import Ledger
from consistency.effects.records import Status
from consistency.effects.results import check_result
from consistency.engine.durable_first import DurableFirst
from consistency.engine.patches import patch_langgraph
from consistency.records.question import GatePass, Question
from consistency.testing.grants import MemoryGrants
from consistency.testing.process import Process
from consistency.testing.saver import MemorySaver
from consistency.testing.store import Entry, MemoryStore


@dataclass(frozen=True)
class RecordedEffect:
    name: str
    node: str
    arguments: dict[str, Any]
    key: str
    # "done", "not_performed" or "unknown".
    status: str
    result: Any
    # How often the function was called.
    sends: int


class LocalThread:
    """`graph` is a compiled graph or a builder. Classes under the current folder may be stored."""

    def __init__(
        self, graph: Any, *, config: RunnableConfig | None = None, context: Any = None
    ) -> None:
        trust(folders=[Path.cwd()])
        patch_langgraph()
        self.graph = graph.compile() if isinstance(graph, StateGraph) else graph
        self.context = context
        self.process = Process()
        self.store = MemoryStore(self.process)
        self.grants = MemoryGrants()
        self.saver = MemorySaver(self.process)
        self.saver.ledger = Ledger(self.store, self.grants, 0, lambda: None)
        own = {"thread_id": "local", CONFIG_KEY_CHECKPOINTER: self.saver}
        configurable = (config or {}).get("configurable", {}) | own
        self.config = cast(RunnableConfig, {**(config or {}), "configurable": configurable})

    def run(self, input: Any = None) -> Any:
        """Return what `graph.invoke` would. With no input, carry on from the last good step."""
        if unknown := self._unknown():
            raise OutcomeUnknown(f"Settle {unknown[0].intent.name} first.")
        if input is not None and not isinstance(input, Command):
            self.grants.end_turn()
        try:
            return self.attempt(input)
        finally:
            for entry in self.store.entries.values():
                entry.status = Status.UNKNOWN if entry.status == Status.STARTED else entry.status

    def resume(self, answer: Any) -> Any:
        """Answer the first waiting question as an operator. `request_approval` takes a bool."""
        return self.run(self.answering(answer))

    def pass_gate(self) -> Any:
        """Approve the static gate at which the graph has stopped, as an operator would."""
        state = self.graph.get_state(self.config)
        if state.interrupts or not state.next:
            raise ValueError("The graph is not waiting at a static gate.")
        shown = state.values.get("pending_action")
        gate = GatePass(ns="", checkpoint_id="", task_ids=[], update={})
        self.grants.add(
            Question(interrupt_id="", nodes=[*state.next], value=shown, gate=gate), None
        )
        return self.run(None if shown is None else Command(update={"human_approved": True}))

    def answering(self, answer: Any) -> Command[Any]:
        """Record an operator's answer to the first question, and return the resuming command."""
        for task in self.graph.get_state(self.config).tasks:
            for asked in task.interrupts if task.result is None else ():
                question = Question(interrupt_id=asked.id, nodes=[task.name], value=asked.value)
                self.grants.add(question, answer)
                kind, address = kind_of(question), self.saver.addresses.get(asked.id)
                is_exact = kind.is_exact and not kind.is_refusal(answer)
                sent = addressed(answer, address, is_exact=is_exact, concerns=None)
                return Command(resume={asked.id: sent})
        raise ValueError("No question is waiting.")

    def settle(self, *, happened: bool, result: Any = None) -> Any:
        """Settle the first unknown outcome as an operator would, and carry on if no other is."""
        if not (unknown := self._unknown()):
            raise ValueError("No outcome is unknown.")
        entry, plain = unknown[0], to_plain(result)
        if happened:
            check_result(plain, json.loads(entry.intent.result_schema or "null"), None)
            entry.finish(Status.DONE, payloads.dump(plain))
        else:
            entry.finish(Status.NOT_PERFORMED, None)
        entry.is_result_typed = False
        return None if unknown[1:] else self.run()

    @property
    def values(self) -> Any:
        return self.graph.get_state(self.config).values

    @property
    def effects(self) -> list[RecordedEffect]:
        return [
            RecordedEffect(
                name=entry.intent.name,
                node=entry.intent.node,
                arguments=payloads.load(entry.intent.arguments),
                key=str(entry.provider_key),
                status=str(entry.status),
                result=payloads.load(entry.result)
                if entry.result and entry.status == Status.DONE
                else None,
                sends=entry.sends,
            )
            for entry in self.store.entries.values()
        ]

    def attempt(self, input: Any) -> Any:
        """One worker's try at a run."""
        return _run_loop().submit(self._attempt(input)).result()

    async def _attempt(self, input: Any) -> Any:
        self.process.attempt += 1
        ledger = self.saver.ledger = Ledger(self.store, self.grants, 0, self.process.check)
        questions = self.saver.questions = AskedQuestions()
        config = merge_configs(
            self.config,
            {"callbacks": [DurableFirst(self.process.settle)]},
            {"configurable": run_context(ledger, questions)},
        )
        try:
            return await self.graph.ainvoke(input, config, context=self.context, durability="sync")
        finally:
            await ledger.wind_down()
            ledger.check_storable()

    def _unknown(self) -> list[Entry]:
        return [entry for entry in self.store.entries.values() if entry.status == Status.UNKNOWN]


@functools.cache
def _run_loop() -> LoopThread:
    """One loop for all tests, as on a worker, so that module-level async clients keep working."""
    return LoopThread("local-runs")
