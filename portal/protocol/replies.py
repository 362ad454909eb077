"""What clients get back. The types also describe the responses in the OpenAPI document."""

import uuid
from collections.abc import Container
from datetime import datetime
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import PregelTask, StateSnapshot
from typing_extensions import TypedDict

from consistency.base import payloads
from consistency.base.graph import Graph
from consistency.records.runs.rows import RunRow
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.rows import ThreadRow
from consistency.state.thread_state import visible_values
from portal.graphs.catalog import assistant_id_of


class Checkpoint(TypedDict):
    thread_id: str
    checkpoint_ns: str
    checkpoint_id: str | None
    checkpoint_map: dict[str, str] | None


class Task(TypedDict):
    id: str
    name: str
    path: list[Any]
    error: str | None
    interrupts: list[Any]
    checkpoint: Checkpoint | None
    state: Any
    result: Any


class State(TypedDict):
    values: Any
    next: list[str]
    tasks: list[Task]
    interrupts: list[Any]
    checkpoint: Checkpoint
    parent_checkpoint: Checkpoint | None
    checkpoint_id: str | None
    parent_checkpoint_id: str | None
    metadata: dict[str, Any]
    created_at: str | None


class Thread(TypedDict):
    thread_id: str
    status: str
    metadata: dict[str, Any]
    values: Any
    interrupts: dict[str, list[Any]]
    created_at: datetime
    updated_at: datetime
    state_updated_at: datetime


class Run(TypedDict):
    run_id: uuid.UUID
    thread_id: str
    assistant_id: str
    status: str
    metadata: dict[str, Any]
    multitask_strategy: str
    cancel_reason: str | None
    created_at: datetime
    updated_at: datetime


def thread_json(
    thread: ThreadRow, state: State | None, metadata: dict[str, Any] | None = None
) -> Thread:
    """If `metadata` is given, it is shown in place of the thread's stored metadata."""
    metadata = payloads.load(thread.metadata) if metadata is None else dict(metadata)
    if thread.graph_id:
        assistant_id = thread.assistant_id or assistant_id_of(thread.graph_id)
        metadata |= {"graph_id": thread.graph_id, "assistant_id": assistant_id}
    tasks = state["tasks"] if state else []
    return {
        "thread_id": thread.thread_id,
        "status": thread.status,
        "metadata": metadata,
        "values": state["values"] if state else None,
        "interrupts": {task["id"]: task["interrupts"] for task in tasks if task["interrupts"]},
        "created_at": thread.created_at,
        "updated_at": thread.updated_at,
        "state_updated_at": thread.state_updated_at,
    }


def ttl_json(thread: ThreadRow) -> dict[str, Any] | None:
    if thread.ttl is None:
        return None
    return {
        "strategy": thread.ttl_strategy,
        "ttl_minutes": thread.ttl.total_seconds() / 60,
        "expires_at": thread.updated_at + thread.ttl,
    }


def kwargs_json(spec: RunSpec) -> dict[str, Any]:
    """Without `config`, `context` and `webhook`, which may hold secrets."""
    return {
        "input": spec.input,
        "command": {"update": spec.update, "goto": spec.goto} if spec.steers else None,
        "interrupt_before": spec.interrupt_before,
        "interrupt_after": spec.interrupt_after,
        "stream_mode": spec.stream_modes,
        "subgraphs": spec.stream_subgraphs,
        "resumable": spec.is_resumable,
    }


def run_json(run: RunRow, thread_id: str) -> Run:
    return {
        "run_id": run.run_id,
        "thread_id": thread_id,
        "assistant_id": run.assistant_id or assistant_id_of(run.graph_id),
        "status": run.status,
        "metadata": payloads.load(run.metadata),
        "multitask_strategy": run.multitask_strategy,
        "cancel_reason": run.stop if run.stop and run.status == "interrupted" else None,
        "created_at": run.created_at,
        "updated_at": run.updated_at,
    }


def state_json(
    snapshot: StateSnapshot, graph: Graph | None = None, open_ids: Container[str] | None = None
) -> State:
    """With `open_ids`, other interrupts are left out: LangGraph still lists answered ones."""
    tasks = [_task_json(task, open_ids) for task in snapshot.tasks]
    checkpoint = checkpoint_json(snapshot.config)
    parent = checkpoint_json(snapshot.parent_config) if snapshot.parent_config else None
    return {
        "values": visible_values(graph, snapshot.values),
        "next": list(snapshot.next),
        "tasks": tasks,
        "interrupts": [interrupt for task in tasks for interrupt in task["interrupts"]],
        "checkpoint": checkpoint,
        "parent_checkpoint": parent,
        "checkpoint_id": checkpoint["checkpoint_id"],
        "parent_checkpoint_id": parent["checkpoint_id"] if parent else None,
        "metadata": dict(snapshot.metadata or {}),
        "created_at": snapshot.created_at,
    }


def checkpoint_json(config: RunnableConfig) -> Checkpoint:
    place = config["configurable"]
    return {
        "thread_id": place["thread_id"],
        "checkpoint_ns": place.get("checkpoint_ns", ""),
        "checkpoint_id": place.get("checkpoint_id"),
        "checkpoint_map": place.get("checkpoint_map"),
    }


def _task_json(task: PregelTask, open_ids: Container[str] | None) -> Task:
    inner = task.state
    return {
        "id": task.id,
        "name": task.name,
        "path": list(task.path),
        "error": None if task.error is None else str(task.error),
        "interrupts": [each for each in task.interrupts if open_ids is None or each.id in open_ids],
        "checkpoint": checkpoint_json(inner) if isinstance(inner, dict) else None,
        "state": state_json(inner, None, open_ids) if isinstance(inner, StateSnapshot) else None,
        "result": task.result,
    }
