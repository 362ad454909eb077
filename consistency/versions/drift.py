"""What the deployed graph would lose or misread in a checkpoint, and which migration fixes it."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from consistency.base.graph import Json
from consistency.base.langgraph_internals.due_nodes import is_field, is_from_node_or_command
from consistency.base.langgraph_internals.names import BRANCH, INTERRUPT, JOIN, TASKS
from consistency.base.langgraph_internals.task_ids import arrived_at, join_of
from consistency.base.spelling import closest_match
from consistency.base.values.codec import encode
from consistency.base.values.errors import UnstorableValue, label
from consistency.versions.decoded_step import DecodedStep
from consistency.versions.operations import MISSING, is_same
from consistency.versions.types import expanded, fits, is_needed, type_name


class Drift:
    """`after` is the step as migrated, or the same object as `before` if no migration applies."""

    def __init__(
        self, before: DecodedStep, after: DecodedStep, supplied: Collection[str] = ()
    ) -> None:
        self.before, self.after, self.supplied = before, after, supplied
        self.route = route = before.route
        self.new_fields: Json = route.new.get("fields", {})
        self.old_fields = {route.field(k): v for k, v in route.old.get("fields", {}).items()}
        self._suggested: list[str] = []
        self._rename_targets: set[str] = set()
        self.written: dict[str, list[Any]] = defaultdict(list)
        for write, value in after.writes:
            if is_field(write.channel) and is_from_node_or_command(write.task_id, write.task_path):
                self.written[write.channel].append(value)

    def problems(self) -> list[str]:
        found = [*self._unreadable()]
        if self.route.old and not self.route.new:
            found.append("The subgraph in which it waits is gone. Put it back.")
        elif self.route.new:
            found += [*self._fields(), *self._missing(), *self._nodes(), *self._waiting_tasks()]
        return list(dict.fromkeys(found))

    def _suggest(self, operation: str) -> str:
        """The code to add. Only the first suggestion spells out the call of `versioned`."""
        self._suggested.append(operation)
        if operation and operation != self._suggested[0]:
            return f"{operation} to that list"
        version = self.route.versions[1]
        return f"versioned(graph, migrations={{{version}: [{operation}]}})"

    def _unreadable(self) -> Iterator[str]:
        if self.after is self.before:
            yield from self.before.unreadable.values()
        elif self.before.unreadable:
            try:
                encode([self.after.values, [value for _, value in self.after.writes]])
            except UnstorableValue:
                yield from self.before.unreadable.values()

    def _fields(self) -> Iterator[str]:
        state = self.after.state
        for name in sorted(self.before.lost):
            yield (
                f"Field {name!r} is stored as a series of writes, and is now gone or has no "
                f"reducer. Keep its reducer, or add {self._rename_or_remove(name)}."
            )
        for name in sorted({*state, *self.written}):
            held = [state[name]] if name in state else []
            if name in self.new_fields:
                yield from self._kept_field(name, held)
            elif any(value is not None for value in (*held, *self.written.get(name, ()))):
                yield (
                    f"Field {name!r} holds a value and is not in the state any more. "
                    f"Add {self._rename_or_remove(name)}."
                )

    def _rename_or_remove(self, name: str) -> str:
        removal = f'RemoveField("{name}")'
        if new_name := closest_match(name, self.new_fields.keys() - self.old_fields.keys()):
            self._rename_targets.add(new_name)
            rename = self._suggest(f'RenameField("{name}", "{new_name}")')
            return f"{rename}, or {removal} to drop it"
        return self._suggest(removal)

    def _kept_field(self, name: str, held: list[Any]) -> Iterator[str]:
        route, old, new = self.route, self.old_fields.get(name), self.new_fields[name]
        writes = self.written.get(name, [])
        # Several writes to a plain field would conflict, so adding a reducer for them is allowed.
        is_misread = old and writes and (old["reducer"] or len(writes) == 1)
        if is_misread and _reducer_name(old) != _reducer_name(new) and not route.migrates:
            yield (
                f"A write to {name!r} is waiting, and the field's reducer has changed. "
                f"If the new one takes the same writes, add {self._suggest('')}."
            )
        is_retyped = old and (
            expanded(old["type"], route.old_classes) != expanded(new["type"], route.new_classes)
        )
        # A TypedDict's types are not enforced, so check only values whose type or content changed.
        is_touched = route.migrates and (
            route.converts(name) or not held or not is_same(held[0], self._earlier_value(name))
        )
        if is_retyped or is_touched:
            for value in held if new["reducer"] else (*held, *writes):
                if not fits(value, new["type"], route.new_classes):
                    yield (
                        f"Field {name!r} holds a value of type {_type_of(value)} that does not "
                        f"fit {type_name(new['type'])}. "
                        f"""Add {self._suggest(f'ConvertField("{name}", convert)')}."""
                    )

    def _earlier_value(self, name: str) -> Any:
        found = (v for k, v in self.before.state.items() if self.route.field(k) == name)
        return next(found, MISSING)

    def _missing(self) -> Iterator[str]:
        # A migration function may have renamed a field that this thread never wrote.
        has_hidden_renames = self.route.has_function and self.old_fields.keys() - {*self.new_fields}
        if not self.route.old or not self.before.state or has_hidden_renames:
            return
        known = {*self.old_fields, *self.after.values, *self.written, *self.supplied}
        for name, new in self.new_fields.items():
            if name not in known | self._rename_targets and is_needed(new):
                yield (
                    f"Field {name!r} is new and required. "
                    f"""Add {self._suggest(f'AddField("{name}", default)')}, or declare it """
                    f"NotRequired[{type_name(new['type'])}] if a later node writes it."
                )

    def _nodes(self) -> Iterator[str]:
        route, after = self.route, self.after
        due = [task.node for task in after.tasks]
        channels = [*after.values.items(), *((w.channel, value) for w, value in after.writes)]
        for channel, value in channels:
            if channel.startswith(BRANCH):
                due.append(channel.removeprefix(BRANCH))
            elif channel == TASKS:
                due += [send.node for send in (value if isinstance(value, list) else [value])]
            elif channel.startswith(JOIN) and (isinstance(value, str) or arrived_at(value)):
                sources, target = join_of(channel)
                if channel not in route.new["nodes"].get(target, {}).get("triggers", ()):
                    yield (
                        f"Node {target!r} is waiting for {' and '.join(map(repr, sources))}, and "
                        "that join has changed. Put it back, or if one of these nodes was "
                        f"renamed, add {self._suggest('RenameNode(old, new)')}."
                    )
        fresh = route.new["nodes"].keys() - set(map(route.node, route.old.get("nodes", ())))
        for node in due:
            if node not in route.new["nodes"]:
                rename = f'RenameNode("{node}", "{closest_match(node, fresh) or "its_successor"}")'
                yield f"It waits at node {node!r}, which is gone. Add {self._suggest(rename)}."

    def _waiting_tasks(self) -> Iterator[str]:
        route = self.route
        asking = {write.task_id for write, _ in self.before.writes if write.channel == INTERRUPT}
        for task in self.before.tasks:
            name = route.node(task.node)
            old, new = route.old.get("nodes", {}).get(task.node), route.new["nodes"].get(name)
            if not (old and new):
                continue
            is_rewired = task.send is None and old["triggers"] != new["triggers"]
            if is_rewired and self.after is self.before:
                yield (
                    f"It waits at node {name!r}, and the joins that lead there have changed. "
                    f"To migrate the thread, add {self._suggest('')}."
                )
            has_asked = task.id in asking - self.before.finished and not route.asks_again(name)
            if has_asked and are_shifted(old.get("questions", []), new.get("questions", [])):
                yield (
                    f"Node {name!r} has asked a question, and now asks others before it, so the "
                    "answer would go to the wrong question. "
                    f"""Add {self._suggest(f'AskAgain("{name}")')}."""
                )


def are_shifted(old: list[str], new: list[str]) -> bool:
    """Rewording questions is harmless, and so is adding or removing some at the end."""
    if len(old) == len(new):
        return old != new and sorted(old) == sorted(new)
    shared = min(len(old), len(new))
    return old[:shared] != new[:shared]


def _reducer_name(field: Any) -> str:
    """The name without its module, since moving a reducer does not change what it does."""
    return str(field["reducer"] or "").rpartition(".")[2]


def _type_of(value: Any) -> str:
    return label(type(value)).rpartition(".")[2]
