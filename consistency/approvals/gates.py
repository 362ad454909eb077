"""The checkpointer of a run: it notes who asks each question, and keeps static gates shut.

LangGraph takes any continuation as leave to pass a static gate, be it crash recovery or the answer
to another branch's question. Here a gate opens only once a pass has been stored on its checkpoint.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, StateSnapshot

from consistency.approvals.addressing import AskedQuestions, address_by_value
from consistency.base.graph import node_path
from consistency.base.langgraph_internals.names import (
    CONFIG_KEY_RESUMING,
    INTERRUPT,
    NULL_TASK_ID,
    RESUME,
)
from consistency.base.langgraph_internals.task_ids import ALIASES, RENAMED, has_tasks
from consistency.base.locks.fence import Fence
from consistency.records.question import Answer, GatePass, Place, Question
from consistency.storage.checkpoints.origins import nodes_before
from consistency.storage.checkpoints.reader import address, locate
from consistency.storage.checkpoints.saver import FencedSaver
from consistency.storage.encoding.steps import Step

# A pass is a pending write by this made-up task, which LangGraph ignores.
PASS = "gate-pass"
# LangGraph checks `interrupt_before` only if some channel has changed since the last pause, and on
# resuming it marks the graph's own channels as seen. This one is not the graph's.
UNSEEN_CHANNEL = "interlock:unseen"


class PausingSaver(FencedSaver):
    def __init__(self, thread_id: str, fence: Fence, shape: int, own_runs: Collection[str]) -> None:
        super().__init__({thread_id: fence}, shape)
        self.thread_id, self.fence, self.own_runs = thread_id, fence, own_runs
        # Set while the graph runs: each graph's `interrupt_after`, by its path of node names.
        self.gates_after: Mapping[str, Collection[str]] | None = None
        self._passed_tasks: list[str] = []
        # The namespaces that the running graph has gone into.
        self._entered: set[str] = set()
        self._asked: dict[str, Place] = {}
        self._aliases: dict[str, str] = {}
        self.asked_questions = AskedQuestions()

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        step = await self.find_step(config)
        if step is None:
            return None
        found = await self.load_step(config, step)
        self._aliases |= step.record.progress.get(ALIASES, {})
        if self.gates_after is None:
            return found
        self._entered.add(step.ns)
        if _has_begun(step):
            return found
        # With `checkpointer=True`, this may be where an earlier call ended or was left.
        has_own_gate = False
        if step.ns and step.ns in self.gates_after and _is_from_earlier_call(step, config):
            is_resumed = bool(config["configurable"].get(CONFIG_KEY_RESUMING))
            has_own_gate = is_resumed and has_tasks(found.checkpoint["channel_values"])
            if not has_own_gate:
                return found
        # A subgraph that a node builds for itself is invisible, so its gate counts as that node's.
        # With `checkpointer=True`, its own namespace has no task ids.
        callers = config.get("metadata", {}).get("langgraph_checkpoint_ns", step.ns)
        is_inside_pass = any(task_id in callers for task_id in self._passed_tasks)
        if is_inside_pass and not has_own_gate and step.run_id not in self.own_runs:
            await self.aput_writes(found.config, [(PASS, True)], PASS)
        elif await self.follows_gate(step, self.gates_after.get(node_path(step.ns), ())):
            raise GraphInterrupt
        else:
            found.checkpoint["channel_versions"][UNSEEN_CHANNEL] = 1
        return found

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        checkpoint["channel_versions"].pop(UNSEEN_CHANNEL, None)
        return await super().aput(config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self._note_questions(config, dict(writes), task_id)
        await super().aput_writes(config, writes, task_id, task_path)

    async def recall_questions(self, config: RunnableConfig) -> None:
        """Take the questions stored at this checkpoint as asked, for a thread made elsewhere."""
        step = await self.find_step(config)
        writes = (await self.load_step(config, step)).pending_writes if step else None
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

    async def pass_gate(self, gate: GatePass) -> None:
        self._passed_tasks += gate["task_ids"]
        config = address(self.thread_id, gate["ns"], gate["checkpoint_id"])
        await self.write_fields(config, gate["update"])
        await self.aput_writes(config, [(PASS, True)], PASS)

    async def write_fields(self, config: RunnableConfig, fields: Mapping[str, Any]) -> None:
        """Write as `Command(update=...)` does, without triggering any node."""
        if fields and (found := await super().aget_tuple(config)):
            earlier = [(c, v) for task, c, v in found.pending_writes or () if task == NULL_TASK_ID]
            await self.aput_writes(found.config, [*earlier, *fields.items()], NULL_TASK_ID)

    async def is_unused(self, answer: Answer) -> bool:
        """Given to its task a second time, an answer would go to that task's next question."""
        place = answer["place"]
        found = await super().aget_tuple(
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
        await self.aput_writes(config, [(INTERRUPT, [asked])], place["task_id"])

    def leave_open(self, question: Question) -> None:
        """For one that an edit has not touched, being in another subgraph."""
        if question.place:
            self._asked[question.interrupt_id] = question.place

    async def hand_up(self, snapshot: StateSnapshot) -> list[Interrupt]:
        """Store subgraphs' questions with the tasks around them, which is where clients look."""
        live = []
        for task in snapshot.tasks:
            own = [each for each in task.interrupts if each.id in self._asked]
            if isinstance(task.state, StateSnapshot):
                inner = await self.hand_up(task.state)
                if new := [each for each in inner if each.id not in {old.id for old in own}]:
                    own += new
                    await self.aput_writes(snapshot.config, [(INTERRUPT, own)], task.id)
            live += own
        return live

    def questions(self, snapshot: StateSnapshot) -> list[Question]:
        """What the paused graph waits for. An interrupt left by an earlier attempt is not live."""
        questions: list[Question] = []
        gated = []
        for task in snapshot.tasks:
            if task.result is not None:
                continue
            inner = []
            if isinstance(task.state, StateSnapshot) and not self._is_left_over(
                task.state, snapshot
            ):
                inner = self.questions(task.state)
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

    async def is_shut_after(self, config: RunnableConfig, gated_nodes: Collection[str]) -> bool:
        step = await self.find_step(config) if gated_nodes else None
        return bool(step and not _has_begun(step) and await self.follows_gate(step, gated_nodes))

    async def follows_gate(self, step: Step, gated_nodes: Collection[str]) -> bool:
        if not gated_nodes:
            return False
        renamed = step.record.progress.get(RENAMED, {})
        ran = {renamed.get(node, node) for node in await nodes_before(step)}
        return bool(ran if gated_nodes == "*" else ran.intersection(gated_nodes))


def _has_begun(step: Step) -> bool:
    """Whether it holds a pass, or the work of a task that started from it."""
    return any(write.task_id != NULL_TASK_ID for write in step.writes)


def _is_from_earlier_call(step: Step, config: RunnableConfig) -> bool:
    return bool(step.record.metadata.get("parents") != config["configurable"].get("checkpoint_map"))


def _schema_of(schema: Any) -> dict[str, Any] | None:
    return schema if isinstance(schema, dict) else None
