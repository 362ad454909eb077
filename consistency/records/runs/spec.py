"""What a run is asked to do.

Old and new processes read each other's specs during a rolling upgrade. So every field is stored, a
field that this release does not know is kept, and a spec says which format a worker must know.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NotRequired, Self, TypedDict

from consistency.base import payloads
from consistency.records.question import Answer, GatePass

FORMAT = 2
# Fields added since format 1, with the format that added each. Such a field is stored only if it is
# set, so that older releases can still run every spec that does not use it.
ADDED_IN = {"repeat_effects": 2}


class Edit(TypedDict):
    values: Any
    as_node: str | None
    # The namespace of the subgraph whose state the edit changes.
    ns: NotRequired[str]
    # For a new thread, in place of `values`: each step's updates, as values and node.
    supersteps: NotRequired[list[list[tuple[Any, str]]]]


@dataclass(kw_only=True)
class RunSpec:
    """Stored with the run. With no input, command or answer, the graph continues where it is."""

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
    # Which effects to send again after a fork or a rollback: all of them, or these ids.
    repeat_effects: bool | list[int] = False
    # The id of the graph schema in the process that accepted the input, command or edit.
    shape: int | None = None
    # The failed runs that this one retries. What they have done counts as done by this one.
    earlier_runs: list[str] = field(default_factory=list)

    # The operators whose API keys took part in this turn, and who therefore may not approve it.
    requesters: list[int] = field(default_factory=list)

    # A factory gets this client's store when the run's graph is built again for reading.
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
    # The fields that a later release has stored, with that release's `format`.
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
        """A spec for a later run that has the same settings."""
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
        """The earliest format that can express this spec."""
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
