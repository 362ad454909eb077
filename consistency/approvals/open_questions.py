"""Notes which task asks each question, and lists the questions that a paused graph waits for."""

from collections.abc import Collection, Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Interrupt, StateSnapshot

from consistency.approvals.addressing import AskedQuestions, address_by_value
from consistency.base.langgraph_internals.names import INTERRUPT, RESUME
from consistency.base.langgraph_internals.task_ids import ALIASES
from consistency.records.question import Answer, GatePass, Place, Question
from consistency.storage.checkpoints.hooks import SaverHook, Writes
from consistency.storage.checkpoints.reader import address, locate
from consistency.storage.checkpoints.saver import FencedSaver
from consistency.storage.encoding.steps import Step


class OpenQuestions(SaverHook):
    def __init__(self, saver: FencedSaver, thread_id: str, entered: Collection[str] = ()) -> None:
        """`entered` has the namespaces that the running graph has entered."""
        self.saver, self.thread_id, self._entered = saver, thread_id, entered
        self.asked_questions = AskedQuestions()
        self._asked: dict[str, Place] = {}
        self._aliases: dict[str, str] = {}

    async def after_read(
        self, config: RunnableConfig, step: Step | None, found: CheckpointTuple | None
    ) -> None:
        self._aliases |= step.record.progress.get(ALIASES, {}) if step else {}

    def before_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str
    ) -> Writes:
        self._note_questions(config, dict(writes), task_id)
        return writes

    async def recall(self, config: RunnableConfig) -> None:
        """Register a checkpoint's stored questions as asked, for a thread made elsewhere."""
        step = await self.saver.find_step(config)
        writes = (await self.saver.load_step(config, step)).pending_writes if step else None
        aliases = step.record.progress.get(ALIASES, {}) if step else {}
        for task_id in {task for task, _, _ in writes or ()}:
            own = {channel: value for task, channel, value in writes or () if task == task_id}
            self._note_questions(config, own, task_id)
            for asked in own.get(INTERRUPT, ()):
                self._asked[asked.id].setdefault("address", address_by_value(asked.value))
        for resume_id, held_id in aliases.items():
            if held_id in self._asked:
                self._asked[held_id].setdefault("resume_id", resume_id)

    def _note_questions(
        self, config: RunnableConfig, by_channel: Mapping[str, Any], task_id: str
    ) -> None:
        for interrupt in by_channel.get(INTERRUPT, ()):
            place: Place = {
                "ns": locate(config)[1],
                "checkpoint_id": config["configurable"]["checkpoint_id"],
                "task_id": task_id,
                "answered": len(by_channel.get(RESUME, ())),
            }
            if answer_to := self.asked_questions.address_of(interrupt):
                place["address"] = answer_to
            if held_id := self._aliases.get(interrupt.id):
                place["resume_id"], interrupt.id = interrupt.id, held_id
            # The task that asks saves the question first, and each enclosing task after it.
            self._asked.setdefault(interrupt.id, place)

    async def is_unused(self, answer: Answer) -> bool:
        """Whether the task lacks this answer. Sent twice, it would answer the next question."""
        place = answer["place"]
        found = await self.saver.read_without_hooks(
            address(self.thread_id, place["ns"], place["checkpoint_id"])
        )
        writes = found.pending_writes if found else None
        given = {
            channel: value for task, channel, value in writes or () if task == place["task_id"]
        }
        return len(given.get(RESUME, ())) == place["answered"]

    async def carry_over(self, question: Question) -> None:
        """Store a question from before an edit as asked by the task at its place."""
        place = question.place
        assert place is not None
        self._asked[question.interrupt_id] = place
        schema = question.response_schema
        asked = Interrupt[Any](question.value, question.interrupt_id, response_schema=schema)
        config = address(self.thread_id, place["ns"], place["checkpoint_id"])
        await self.saver.aput_writes(config, [(INTERRUPT, [asked])], place["task_id"])

    def leave_open(self, question: Question) -> None:
        """Keep a question open that an edit did not touch, since it is in another subgraph."""
        if question.place:
            self._asked[question.interrupt_id] = question.place

    async def copy_to_parents(self, snapshot: StateSnapshot) -> list[Interrupt]:
        """Copy subgraphs' questions to the enclosing tasks, where clients look for them."""
        live = []
        for task in snapshot.tasks:
            own = [each for each in task.interrupts if each.id in self._asked]
            if isinstance(task.state, StateSnapshot):
                inner = await self.copy_to_parents(task.state)
                if new := [each for each in inner if each.id not in {old.id for old in own}]:
                    own += new
                    await self.saver.aput_writes(snapshot.config, [(INTERRUPT, own)], task.id)
            live += own
        return live

    def waiting_in(self, snapshot: StateSnapshot) -> list[Question]:
        """The questions that the paused graph waits for. Leaves out stale interrupts."""
        questions: list[Question] = []
        gated = []
        for task in snapshot.tasks:
            if task.result is not None:
                continue
            inner, subgraph = [], task.state
            if isinstance(subgraph, StateSnapshot) and not self._is_left_over(subgraph, snapshot):
                inner = self.waiting_in(subgraph)
            found = {question.interrupt_id for question in inner}
            own = [
                Question(
                    interrupt_id=interrupt.id,
                    nodes=[task.name],
                    value=interrupt.value,
                    response_schema=_schema_of(interrupt.response_schema),
                    place=self._asked[interrupt.id],
                )
                for interrupt in task.interrupts
                if interrupt.id in self._asked and interrupt.id not in found
            ]
            questions += inner + own
            if not inner and not own:
                gated.append(task)
        if gated:
            place = snapshot.config["configurable"]
            values = snapshot.values if isinstance(snapshot.values, Mapping) else {}
            gate: GatePass = {
                "ns": place.get("checkpoint_ns", ""),
                "checkpoint_id": place["checkpoint_id"],
                "task_ids": [task.id for task in gated],
                "update": {},
            }
            questions.append(
                Question(
                    interrupt_id=f"gate-{gate['checkpoint_id']}",
                    nodes=list(dict.fromkeys(task.name for task in gated)),
                    value=values.get("pending_action"),
                    gate=gate,
                )
            )
        return questions

    def _is_left_over(self, inner: StateSnapshot, outer: StateSnapshot) -> bool:
        """With `checkpointer=True`, an earlier call may be unfinished while this one is gated."""
        parents = (inner.metadata or {}).get("parents", {}).values()
        is_own = outer.config["configurable"]["checkpoint_id"] in parents
        ns = inner.config["configurable"].get("checkpoint_ns", "")
        return bool(self._entered) and not (is_own or ":" in ns or ns in self._entered)


def _schema_of(schema: Any) -> dict[str, Any] | None:
    return schema if isinstance(schema, dict) else None
