"""Logging a lasting fault when it begins and ends, however often it is met in between."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

REMIND_EVERY = 60.0


def cause_of(error: BaseException) -> str:
    # Redis quotes the arguments of a command that it lacks, and HELLO's hold the password.
    return str(error).partition("\n")[0].partition(", with args")[0] or type(error).__name__


class Outage:
    def __init__(self, logger: logging.Logger, subject: str) -> None:
        self._logger, self._subject = logger, subject
        self._is_reported = False
        self._reported_at = float("-inf")

    @contextmanager
    def surviving(self, *logged_elsewhere: type[Exception]) -> Iterator[None]:
        """For one round of a loop that must go on whatever happens."""
        try:
            yield
        except logged_elsewhere:
            pass
        except Exception as error:
            self.report(error)
        else:
            self.end()

    def report(self, error: BaseException) -> None:
        # A fault that comes and goes is logged at most once a second.
        if time.monotonic() - self._reported_at > (REMIND_EVERY if self._is_reported else 1):
            self._is_reported, self._reported_at = True, time.monotonic()
            self._logger.warning("%s is failing: %s", self._subject, cause_of(error))

    def end(self) -> None:
        if self._is_reported:
            self._is_reported = False
            self._logger.warning("%s works again.", self._subject)
