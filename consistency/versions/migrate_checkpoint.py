"""Migrates one checkpoint with its pending writes, in memory."""

import itertools
from dataclasses import replace
from typing import Any

from langgraph.channels import BaseChannel
from langgraph.constants import START

from consistency.approvals.addressing import mark_migrated
from consistency.base.graph import Json
from consistency.base.langgraph_internals.due_nodes import is_field, is_from_node_or_command
from consistency.base.langgraph_internals.names import (
    BRANCH,
    DELTA_COUNTERS,
    INTERRUPT,
    JOIN,
    NO_WRITES,
    RESUME,
    TASKS,
    interrupt_id_of,
)
from consistency.base.langgraph_internals.task_ids import (
    ALIASES,
    RENAMED,
    WaitingTask,
    arrived_at,
    has_fired,
    join_of,
    renamed_trigger,
)
from consistency.schemas.errors import MigrationFailed
from consistency.storage.encoding.steps import Write
from consistency.versions.decoded_step import DecodedStep, Pending, nodes_seen_in
from consistency.versions.operations import MISSING, State, added_up, is_same
from consistency.versions.route import Route


class CheckpointMigration:
    """`ns` is the migrated namespace, and `outer` the unmigrated state of the parent graphs."""

    def __init__(self, decoded: DecodedStep, ns: str, outer: State) -> None:
        self.before, self.route, self.ns = decoded, decoded.route, ns
        self.outer = outer if self.route.is_inherited else {}
        self.unwritten = self._unwritten()
        self.base = self.outer | self.unwritten | decoded.state
        # The thread's first input has not been applied yet, so there is no other state.
        self.is_blank = START in decoded.values and not decoded.state
        self.tasks = {task.id: self._moved(task) for task in decoded.tasks}

    def after(self) -> DecodedStep:
        values = self._state() | self._controls()
        return replace(
            self.before,
            ns=self.ns,
            progress=self._progress(values),
            metadata={k: v for k, v in self.before.metadata.items() if k != DELTA_COUNTERS},
            values=values,
            writes=self._writes(),
            tasks=list(self.tasks.values()),
        )

    def _unwritten(self) -> State:
        """The empty values, such as [], that a node would see in unwritten reducer fields."""
        channels = self.route.graph.channels if self.route.graph else {}
        specs = {
            name: channels.get(self.route.field(name) or "")
            for name, described in self.route.old.get("fields", {}).items()
            if described["reducer"] and name not in self.before.values and self.route.has_function
        }
        return {
            name: spec.get()
            for name, spec in specs.items()
            if isinstance(spec, BaseChannel) and spec.is_available()
        }

    def _state(self) -> State:
        route, state = self.route, self.before.state
        if self.is_blank:
            return {}
        given = self.unwritten | state
        migrated = route.view(given, self.outer) if route.is_inherited else route.whole(given)
        if route.graph is None:
            if any(not is_same(migrated.get(k, MISSING), value) for k, value in state.items()):
                raise MigrationFailed(
                    "The thread waits inside a subgraph that its node compiles while it runs, "
                    "which cannot be migrated. Compile that subgraph at the top of its module."
                )
            return state
        # A subgraph does not get the fields that a migration adds to its parent.
        own = {*route.new["fields"], *map(route.field, state)}
        return {
            name: value
            for name, value in migrated.items()
            if (name in own or not route.is_inherited)
            and not is_same(self.unwritten.get(name, MISSING), value)
        }

    def _controls(self) -> dict[str, Any]:
        """The channels that are not state fields: the input, `Send`s, edges and joins."""
        control: dict[str, Any] = {}
        for channel, value in self.before.values.items():
            if channel == START and self.is_blank and isinstance(value, dict):
                control[START] = self.route.view(value, self.outer)
            elif not is_field(channel):
                now = self._channel(channel)
                is_one_edge_now = channel.startswith(JOIN) and now.startswith(BRANCH)
                control[now] = None if is_one_edge_now else self._control(channel, value)
        return control

    def _control(self, channel: str, value: Any) -> Any:
        route = self.route
        if channel == TASKS:
            return route.goto(value, self.base)
        if channel == START:
            return route.update(value, self.base)
        if channel.startswith(JOIN):
            if isinstance(value, str):
                return route.node(value)
            arrived = set(map(route.node, arrived_at(value)))
            return (arrived, value[1]) if isinstance(value, tuple) else arrived
        return value

    def _channel(self, channel: str) -> str:
        route = self.route
        if channel.startswith(BRANCH):
            return renamed_trigger(channel, route.node)
        if channel.startswith(JOIN):
            now = renamed_trigger(channel, route.node)
            is_gone = route.graph is not None and now not in route.graph.channels
            has_triggered = is_gone and has_fired(channel, self.before.values)
            return BRANCH + route.node(join_of(channel)[1]) if has_triggered else now
        return route.field(channel) or ""

    def _progress(self, values: dict[str, Any]) -> Json:
        progress, route = self.before.progress, self.route
        newest = max(progress["channel_versions"].values(), default=1)
        known = {self._channel(k): v for k, v in progress["channel_versions"].items()}
        # A field with a version and no value would be rebuilt from its old writes.
        versions = {k: v for k, v in known.items() if not is_field(k)}
        versions |= {name: known.get(name, newest) for name in values}
        seen = {
            route.node(node): {self._channel(k): v for k, v in channels.items()}
            for node, channels in progress["versions_seen"].items()
        }
        updated = progress.get("updated_channels")
        renamed = {node: route.node(node) for node in route.old.get("nodes", ())}
        renamed |= {k: route.node(v) for k, v in progress.get(RENAMED, {}).items()}
        notes = {ALIASES: self._aliases(), RENAMED: {k: v for k, v in renamed.items() if k != v}}
        return {
            **{key: value for key, value in progress.items() if key not in notes},
            **{key: value for key, value in notes.items() if value},
            "channel_versions": versions,
            "versions_seen": seen,
            "updated_channels": updated and sorted({*map(self._channel, updated)} - {""}),
        }

    def _aliases(self) -> dict[str, str]:
        earlier, aliases = self.before.progress.get(ALIASES, {}), {}
        answered = {w.task_id: len(value) for w, value in self.before.writes if w.channel == RESUME}
        for task in self.before.tasks:
            old = interrupt_id_of(task.ns, answered.get(task.id, 0))
            new = interrupt_id_of(self.tasks[task.id].ns, answered.get(task.id, 0))
            if new != earlier.get(old, old) and not self.route.asks_again(self.tasks[task.id].node):
                aliases[new] = earlier.get(old, old)
        return aliases

    def _moved(self, task: WaitingTask) -> WaitingTask:
        graph = self.route.new or nodes_seen_in(self.before.progress)
        position = self.before.position._replace(ns=self.ns)
        return position.task(self.route.node(task.node), task.send, graph)

    def _writes(self) -> list[Pending]:
        def attempt(pending: Pending) -> tuple[str, int]:
            return pending.write.task_id, pending.write.fence

        writes: list[Pending] = []
        for _, group in itertools.groupby(sorted(self.before.writes, key=attempt), attempt):
            writes += self._writes_of_task(list(group))
        if self.route.has_function and len(self.before.finished) > 1:
            self._check_writes_add_up(writes)
        return sorted(writes, key=lambda pending: pending.write[:3])

    def _writes_of_task(self, group: list[Pending]) -> list[Pending]:
        first = group[0].write
        task = self.tasks.get(first.task_id)
        if task:
            if task.node == START:
                return []  # The start task only copies the input, and will run again.
            first = first._replace(task_id=task.id, task_path=task.stored_path)
        elif first.task_path and any(old != new.id for old, new in self.tasks.items()):
            raise MigrationFailed(
                "The thread has stored results of `@task` calls or of an error handler, which "
                "cannot follow a renamed or rewired node. Keep the node until the thread moves on."
            )
        first = first._replace(node=self.route.node(first.node))
        forgotten = (INTERRUPT, RESUME) if task and self.route.asks_again(task.node) else ()
        notes = [
            Pending(
                first._replace(idx=write.idx, channel=write.channel),
                self._marked(write, value),
            )
            for write, value in group
            if write.idx < 0 and write.channel not in forgotten
        ]
        results = [(write.channel, value) for write, value in group if write.idx >= 0]
        is_update = is_from_node_or_command(first.task_id, first.task_path)
        migrated = self._results(results) if is_update else results
        if results and not migrated:
            migrated = [(NO_WRITES, None)]  # With no write, the task would count as unfinished.
        return notes + [
            Pending(first._replace(idx=idx, channel=channel), value)
            for idx, (channel, value) in enumerate(migrated)
        ]

    def _marked(self, write: Write, value: Any) -> Any:
        """Mark stored answers as predating the migration, since their node gets them again."""
        if write.channel != RESUME or not isinstance(value, list):
            return value
        return [mark_migrated(answer, self.route.crossing) for answer in value]

    def _results(self, results: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        fields = [pair for pair in results if is_field(pair[0])]
        # One task may write to a reducer field more than once.
        updates = (
            [dict(fields)] if len(dict(fields)) == len(fields) else [{k: v} for k, v in fields]
        )
        control = [(self._channel(k), self._control(k, v)) for k, v in results if not is_field(k)]
        migrated = [self.route.write(update, self.base) for update in updates]
        return [pair for update in migrated for pair in update.items()] + control

    def _check_writes_add_up(self, migrated: list[Pending]) -> None:
        """Refuse a migration function that combines fields which different tasks wrote."""
        route = self.route
        expected = route.whole(_total(self.base, self.before.writes, route, migrated=False))
        if not is_same(_total(route.whole(self.base), migrated, route, migrated=True), expected):
            raise MigrationFailed(
                "A migration function cannot be applied safely to the waiting writes of several "
                "nodes: its result depends on them together. Write it with AddField, "
                "RenameField, ConvertField or RemoveField."
            )


def _total(state: State, writes: list[Pending], route: Route, *, migrated: bool) -> State:
    fields = (route.new if migrated else route.old).get("fields", {})
    reducing = [name for name, described in fields.items() if described["reducer"]]
    reducers = route.reducers(reducing, len(route.operations) if migrated else 0)
    for write, value in sorted(writes, key=lambda pending: pending.write[:3]):
        if write.channel in fields:
            state = added_up(state, {write.channel: value}, reducers)
    return state
