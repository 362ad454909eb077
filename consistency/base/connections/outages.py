"""Logs the start and end of an outage, instead of every failure in between."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

REMIND_EVERY = 60.0


def cause_of(error: BaseException) -> str:
    # Redis quotes the arguments of an unknown command, and those of HELLO include the password.
    return str(error).partition("\n")[0].partition(", with args")[0] or type(error).__name__


class Outage:
    def __init__(self, logger: logging.Logger, subject: str) -> None:
        self._logger, self._subject = logger, subject
        self._is_reported = False
        self._reported_at = float("-inf")

    @contextmanager
    def surviving(self, *logged_elsewhere: type[Exception]) -> Iterator[None]:
        """Log and swallow any error, for one iteration of a loop that must keep running."""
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
