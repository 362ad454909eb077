"""What came of a run."""

import sysconfig
import traceback
from dataclasses import dataclass
from typing import Any, Self, TypedDict

from consistency.base import payloads
from consistency.records.question import Question
from consistency.records.runs.models import RunStatus, Stop

LONGEST_MESSAGE = 10_000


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
    # The run was cancelled, and what it wrote is deleted.
    is_rolled_back: bool = False
    # The graph cannot take what the client sent, so what the run wrote is deleted.
    is_discarded: bool = False
    # The discarded run was an edit or a command. Its caller is told, and the thread has not failed.
    is_aside: bool = False
    # The thread did not fit the code, so the run wrote nothing.
    has_not_begun: bool = False

    @classmethod
    def failed(cls, error: str, message: str, status: RunStatus = RunStatus.ERROR) -> Self:
        return cls(status=status, failure={"error": error, "message": message, "traceback": ""})

    @classmethod
    def stopped(cls, stop: Stop) -> Self:
        if stop == Stop.TIMEOUT:
            message = "The run took longer than its graph's timeout. Its finished steps are kept."
            return cls.failed("RunTimeout", message, RunStatus.TIMEOUT)
        return cls(status=RunStatus.INTERRUPTED, is_rolled_back=stop == Stop.ROLLBACK)

    def with_unknown(self, effect: str) -> "Outcome":
        """However the run ended, its client must be told that an effect's outcome is unknown."""
        if self.failure and self.failure["error"] == "OutcomeUnknown":
            return self
        outcome = Outcome.failed(
            "OutcomeUnknown",
            f"{effect} may or may not have happened, since the run ended with no result from it. "
            "An operator must settle it in the effect ledger.",
        )
        outcome.is_rolled_back = self.is_rolled_back
        return outcome

    @property
    def is_refused(self) -> bool:
        """The run leaves the thread as it found it, and the run's answers are not used up."""
        return self.is_discarded or self.has_not_begun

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
