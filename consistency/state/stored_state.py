"""Shows a thread's state as stored, for when its graph rejects the state or cannot be built.

LangGraph builds each waiting node's input just to list the next nodes, so one invalid value would
make the whole thread unreadable. Here only reducers run, and their errors are tolerated.
"""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.channels import BaseChannel, LastValue
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.constants import END
from langgraph.types import PregelTask, StateSnapshot

from consistency.base.graph import Graph, Json, description_at
from consistency.base.langgraph_internals.due_nodes import is_field
from consistency.base.langgraph_internals.names import (
    DELTA_COUNTERS,
    ERROR,
    ERROR_SOURCE_NODE,
    INTERRUPT,
    MISSING,
    NULL_TASK_ID,
    RESUME,
    ROOT,
    DeltaSnapshot,
    TranscriptRef,
    replay_channel,
)
from consistency.base.langgraph_internals.task_ids import Position, WaitingTask, waiting_tasks
from consistency.base.values.codec import encode
from consistency.records.graph_schemas import load_schema
from consistency.storage.checkpoints.reader import CheckpointReader, locate
from consistency.versions.decoded_step import nodes_seen_in

# The channels that hold the whole state: of a state that is one value, and of the functional API.
WHOLE_VALUES = (ROOT, END)
NOT_OUTPUT = (ERROR, ERROR_SOURCE_NODE, INTERRUPT, RESUME)

Writes = list[tuple[str, Any]]


async def stored_snapshot(
    reader: CheckpointReader,
    saved: CheckpointTuple,
    graph: Graph | None,
    outline: Json,
    *,
    is_current: bool,
) -> StateSnapshot:
    """What `graph.aget_state` gives. `outline` has the graph's `nodes` and `subgraphs`."""
    step = StoredStep(reader, saved, graph, outline)
    thread_id, ns = locate(saved.config)
    at = Position(ns, saved.checkpoint["id"], saved.metadata.get("step", -1))
    stored = saved.checkpoint["channel_values"]
    waiting = waiting_tasks(at, dict(saved.checkpoint), stored, outline)
    waiting = [task for task in waiting if task.node in outline["nodes"]]

    values = await step.values()
    with contextlib.suppress(Exception):
        values = step.with_writes(values, step.output[NULL_TASK_ID])
    finished = [task for task in waiting if is_current and step.output[task.id]]
    try:
        in_order = sorted(finished, key=lambda task: task.stored_path)
        values = step.with_writes(values, [w for task in in_order for w in step.output[task.id]])
    except Exception:
        # These writes failed the run: a reducer raised, they conflict, or the result cannot be
        # stored. Show the checkpoint, which is the last good state.
        finished = []

    tasks = []
    for task in waiting:
        inner: RunnableConfig = {"configurable": {"thread_id": thread_id, "checkpoint_ns": task.ns}}
        shown = step.task(task, is_over=task in finished)
        tasks.append(shown._replace(state=inner) if task.node in outline["subgraphs"] else shown)
    return StateSnapshot(
        values=step.shown(values),
        next=tuple(task.node for task in waiting if task not in finished),
        config=_with_map(saved.config, saved),
        metadata=saved.metadata,
        created_at=saved.checkpoint["ts"],
        parent_config=saved.parent_config and _with_map(saved.parent_config, saved),
        tasks=tuple(tasks),
        interrupts=tuple(each for task in tasks for each in task.interrupts),
    )


async def stored_outline(schema_id: int | None, saved: CheckpointTuple) -> Json:
    """The outline of the graph that wrote the checkpoint."""
    description = (await load_schema(schema_id)).description if schema_id else {}
    outline = description_at(description, locate(saved.config)[1])
    return outline or {**nodes_seen_in(dict(saved.checkpoint)), "subgraphs": {}}


class StoredStep:
    def __init__(
        self, reader: CheckpointReader, saved: CheckpointTuple, graph: Graph | None, outline: Json
    ) -> None:
        self.reader, self.saved, self.graph = reader, saved, graph
        channels = graph.channels if graph else _plain_channels(outline)
        self.channels = {k: each for k, each in channels.items() if isinstance(each, BaseChannel)}
        self.output: defaultdict[str, Writes] = defaultdict(list)
        self.notes: dict[tuple[str, str], Any] = {}
        for task_id, channel, value in saved.pending_writes or ():
            if channel in NOT_OUTPUT:
                self.notes[task_id, channel] = value
            else:
                self.output[task_id].append((channel, value))

    async def values(self) -> dict[str, Any]:
        stored, values = self.saved.checkpoint["channel_values"], {}
        counted: Any = self.saved.metadata.get(DELTA_COUNTERS, ())
        written = self.saved.checkpoint["channel_versions"]
        for name in filter(_is_shown, dict.fromkeys([*self.channels, *written, *stored])):
            if name in stored:
                values[name] = await self._unwrapped(stored[name])
            elif name in written and name in counted:
                values[name] = await self._replayed(name)
            elif name in self.channels:
                with contextlib.suppress(Exception):  # Most channels start empty.
                    values[name] = self.channels[name].from_checkpoint(MISSING).get()
        return values

    def with_writes(self, values: dict[str, Any], writes: Writes) -> dict[str, Any]:
        changed = {}
        for name, new in _by_channel(writes).items():
            # A copy, since a reducer may change its value in place and then raise.
            held = copy.deepcopy(values[name]) if name in values else MISSING
            channel = self.channels[name].from_checkpoint(held)
            channel.update(new)
            changed[name] = channel.get()
        if not self.reader.salvaged:
            encode(changed)
        return values | changed

    def shown(self, values: dict[str, Any]) -> Any:
        if self.graph is None:
            return next((values[name] for name in WHOLE_VALUES if name in values), values)
        names = self.graph.stream_channels_asis
        if isinstance(names, str):
            return values.get(names)
        return {k: v for k, v in values.items() if k in names or k not in self.channels}

    def task(self, task: WaitingTask, *, is_over: bool) -> PregelTask:
        result = None
        if output := self.output[task.id]:
            result = self.shown({k: _as_one(v) for k, v in _by_channel(output).items()})
        return PregelTask(
            id=task.id,
            name=task.node,
            path=task.snapshot_path,
            error=self.notes.get((task.id, ERROR)),
            interrupts=() if is_over else tuple(self.notes.get((task.id, INTERRUPT), ())),
            result=result,
        )

    async def _unwrapped(self, value: Any) -> Any:
        if isinstance(value, TranscriptRef):
            transcript = await self.reader.aget_transcript(config=self.saved.config, ref=value)
            return [entry.value for entry in transcript.entries]
        return value.value if isinstance(value, DeltaSnapshot) else value

    async def _replayed(self, name: str) -> Any:
        """A delta channel's value, or its raw writes if the reducer is missing or raises."""
        config = self.saved.config
        found = await self.reader.aget_delta_channel_history(config=config, channels=[name])
        history = found[name]
        with contextlib.suppress(Exception):
            return replay_channel(self.channels[name], copy.deepcopy(history)).get()
        seed = [await self._unwrapped(history["seed"])] if "seed" in history else []
        return {"$writes": [*seed, *(value for _, _, value in history["writes"])]}


def _plain_channels(outline: Json) -> Mapping[str, BaseChannel[Any, Any, Any]]:
    """Channels for the fields without a reducer, which need none of the graph's code."""
    fields = outline.get("fields", {}).items()
    return {name: LastValue(Any) for name, field in fields if field["channel"] == "LastValue"}


def _is_shown(channel: str) -> bool:
    return is_field(channel) or channel in WHOLE_VALUES


def _by_channel(writes: Iterable[tuple[str, Any]]) -> Mapping[str, list[Any]]:
    grouped = defaultdict(list)
    for channel, value in writes:
        if _is_shown(channel):
            grouped[channel].append(value)
    return grouped


def _as_one(writes: list[Any]) -> Any:
    """A task's writes to one channel, as LangGraph shows them in the task's result."""
    return writes[0] if len(writes) == 1 else {"$writes": writes}


def _with_map(config: RunnableConfig, saved: CheckpointTuple) -> RunnableConfig:
    place, parents = config["configurable"], saved.metadata.get("parents")
    if not parents:
        return config
    own = {place["checkpoint_ns"]: place["checkpoint_id"]}
    return {"configurable": place | {"checkpoint_map": parents | own}}
