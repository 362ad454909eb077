"""What a run is asked to do.

Old and new processes read each other's orders during a rolling upgrade. So every field is stored,
a field that this release does not know is kept, and an order says which format a worker must know.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NotRequired, Self, TypedDict

from consistency.base import payloads
from consistency.records.question import Answer, GatePass

FORMAT = 2
# Fields added since format 1, by the format that added them. Each is stored only if it is set, so
# that older releases can still run every order that does without it.
ADDED_IN = {"repeat_effects": 2}


class Edit(TypedDict):
    values: Any
    as_node: str | None
    # Of the subgraph whose state it changes.
    ns: NotRequired[str]
    # For a new thread, in place of `values`: each step's updates, as values and node.
    supersteps: NotRequired[list[list[tuple[Any, str]]]]


@dataclass(kw_only=True)
class RunSpec:
    """Stored with the run. One with no input, command or answer continues where the graph is."""

    input: Any = None
    update: Any = None
    goto: list[Any] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    passes: list[GatePass] = field(default_factory=list)
    # End the turn without running anything, after writing these fields.
    end_turn: dict[str, Any] | None = None
    edit: Edit | None = None
    # The id of an earlier checkpoint, from which the thread goes on instead of from its latest.
    fork: str = ""
    # Of the effects that the thread has gone back over, those to send again: all, or these ids.
    repeat_effects: bool | list[int] = False
    # The graph's shape where the input, command or edit was accepted.
    shape: int | None = None
    # The failed runs that this one retries. What they have done counts as done by this one.
    earlier_runs: list[str] = field(default_factory=list)

    # The operators whose API keys took part in this turn, and who therefore may not approve it.
    requesters: list[int] = field(default_factory=list)

    # Whose store a factory is given when the run's graph is made again for reading.
    client: int | None = None
    # None for the graph's default assistant.
    assistant_id: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    context: Any = None
    interrupt_before: list[str] | str | None = None
    interrupt_after: list[str] | str | None = None
    stream_modes: list[str] = field(default_factory=list)
    stream_subgraphs: bool = False
    is_resumable: bool = False
    # A URL to tell when the run has finished.
    webhook: str = ""
    # What a later release has stored, with its `format`.
    unknown: dict[str, Any] = field(default_factory=dict)

    @property
    def steers(self) -> bool:
        return self.update is not None or bool(self.goto)

    @property
    def begins_turn(self) -> bool:
        return (self.input is not None or bool(self.fork)) and not self.earlier_runs

    @property
    def supplied_fields(self) -> list[str]:
        sent = (self.input, self.update, self.edit and self.edit["values"])
        return [name for each in sent if isinstance(each, Mapping) for name in each]

    def follow_up(self) -> "RunSpec":
        """An order that carries on with the same settings."""
        return RunSpec(
            requesters=self.requesters,
            client=self.client,
            assistant_id=self.assistant_id,
            config=self.config,
            context=self.context,
            interrupt_before=self.interrupt_before,
            interrupt_after=self.interrupt_after,
            stream_modes=self.stream_modes or ["values"],
            stream_subgraphs=self.stream_subgraphs,
            is_resumable=self.is_resumable,
            webhook=self.webhook,
            unknown=self.unknown,
        )

    @property
    def format(self) -> int:
        """The earliest that can express it."""
        needed = [number for name, number in ADDED_IN.items() if getattr(self, name)]
        return int(max([self.unknown.get("format", 1), *needed]))

    def dump(self) -> bytes:
        stored = {k: v for k, v in vars(self).items() if v or k not in ADDED_IN}
        stored |= stored.pop("unknown")
        return payloads.dump(stored | ({"format": self.format} if self.format > 1 else {}))

    @classmethod
    def load(cls, payload: bytes) -> Self:
        stored = payloads.load(payload)
        if stored.get("format", 1) <= FORMAT:
            stored.pop("format", None)
        known = {name: stored.pop(name) for name in cls.__dataclass_fields__.keys() & stored}
        return cls(**known, unknown=stored)
