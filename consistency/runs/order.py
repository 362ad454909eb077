"""What a run is asked to do, and what came of it."""

import sysconfig
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NotRequired, Self, TypedDict

from consistency import payloads
from consistency.approvals.question import Answer, GatePass, Question
from consistency.runs.models import RunStatus, Stop

LONGEST_MESSAGE = 10_000


class Edit(TypedDict):
    values: Any
    as_node: str | None
    # Of the subgraph whose state it changes.
    ns: NotRequired[str]
    # For a new thread, in place of `values`: each step's updates, as values and node.
    supersteps: NotRequired[list[list[tuple[Any, str]]]]


@dataclass(kw_only=True)
class Order:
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

    @property
    def steers(self) -> bool:
        return self.update is not None or bool(self.goto)

    @property
    def supplied_fields(self) -> list[str]:
        sent = (self.input, self.update, self.edit and self.edit["values"])
        return [name for each in sent if isinstance(each, Mapping) for name in each]

    def follow_up(self) -> "Order":
        """An order that carries on with the same settings."""
        return Order(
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
        )

    def dump(self) -> bytes:
        blank = vars(Order())
        return payloads.dump(
            {key: value for key, value in vars(self).items() if value != blank[key]}
        )

    @classmethod
    def load(cls, payload: bytes) -> Self:
        return cls(**payloads.load(payload))


class Failure(TypedDict):
    error: str
    message: str
    # For operators; clients never see it.
    traceback: str


@dataclass(kw_only=True)
class Outcome:
    status: RunStatus
    failure: Failure | None = None
    # All that the graph now waits for, or None if the run did not get far enough to know.
    questions: list[Question] | None = None
    # The graph has nothing left to run.
    is_at_rest: bool = False
    # The state, from which a few fields are kept for searching.
    values: Any = None
    # Delete what the run wrote.
    is_discarded: bool = False
    # It was refused before it wrote anything, so its answers are not used up.
    has_not_begun: bool = False

    @classmethod
    def failed(cls, error: str, message: str, status: RunStatus = RunStatus.ERROR) -> Self:
        return cls(status=status, failure={"error": error, "message": message, "traceback": ""})

    @classmethod
    def stopped(cls, stop: Stop) -> Self:
        if stop == Stop.TIMEOUT:
            message = "The run took longer than its graph's timeout. Its finished steps are kept."
            return cls.failed("RunTimeout", message, RunStatus.TIMEOUT)
        return cls(status=RunStatus.INTERRUPTED, is_discarded=stop == Stop.ROLLBACK)

    def with_unknown(self, effect: str) -> "Outcome":
        """However the run ended, an effect with no outcome is what its client must hear of."""
        if self.failure and self.failure["error"] == "OutcomeUnknown":
            return self
        outcome = Outcome.failed(
            "OutcomeUnknown",
            f"{effect} may or may not have happened, since the run ended with no result from it. "
            "An operator must settle it in the effect ledger.",
        )
        outcome.is_discarded = self.is_discarded
        return outcome

    @property
    def interrupts(self) -> list[dict[str, Any]]:
        return [
            question.as_interrupt() for question in self.questions or () if not question.is_gate
        ]

    def dump(self) -> bytes | None:
        if self.failure or self.interrupts:
            return payloads.dump({"failure": self.failure, "interrupts": self.interrupts})
        return None


def failure_of(error: BaseException) -> Failure:
    """Never fails, whatever the exception holds."""
    described = traceback.TracebackException.from_exception(error)
    return {
        "error": type(error).__name__,
        "message": _storable(str(described)[:LONGEST_MESSAGE]),
        "traceback": _storable("".join(described.format())[-5 * LONGEST_MESSAGE :]),
    }


def _is_in_library(filename: str) -> bool:
    return "site-packages" in filename or filename.startswith(sysconfig.get_path("stdlib"))


def origin_of(error: BaseException) -> str:
    """The error's class and the line that raised it, preferably one outside the libraries."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames[1:] if not _is_in_library(frame.filename)]
    places = [f" at {frame.filename}:{frame.lineno} in {frame.name}" for frame in own or frames]
    return type(error).__name__ + "".join(places[-1:])


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
