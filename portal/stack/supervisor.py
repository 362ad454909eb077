"""Restarts whatever dies, until a signal says to stop."""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from portal.stack.children import Child
from portal.stack.errors import StackError
from portal.stack.output import say
from portal.stack.processes import POLL_SECONDS
from portal.stack.server import PrivateServer

# Seconds to wait after the first, second, ... death in a row. The last one repeats.
BACK_OFF = (0, 0.5, 1, 2, 4, 8)
# A process that lived this long was not in a crash loop.
STEADY_SECONDS = 10
# Start-up fails after this many deaths in a row, since waiting will not fix a wrong set-up.
DEATHS_AT_START = 4


class StopRequested(Exception):
    pass


@dataclass
class Watched:
    process: Child | PrivateServer
    launched_at: float
    deaths: int = 0
    restart_at: float | None = None

    def keep_alive(self) -> None:
        now = time.monotonic()
        if self.restart_at is None and not self.process.running:
            self.process.stop()
            if now - self.launched_at > STEADY_SECONDS:
                self.deaths = 0
            delay = BACK_OFF[min(self.deaths, len(BACK_OFF) - 1)]
            self.deaths += 1
            self.restart_at = now + delay
            say(f"{self.process.name} stopped. Restarting it{f' in {delay} s' if delay else ''}.")
        if self.restart_at is not None and now >= self.restart_at:
            self.restart_at, self.launched_at = None, now
            try:
                self.process.launch()
            except (StackError, OSError) as error:
                say(str(error))  # The next round counts this as a death.


class Supervisor:
    def __init__(self) -> None:
        self._watched: list[Watched] = []
        self._stop_requested = False
        self._in_foreground = False

    def catch_signals(self) -> None:
        signal.signal(signal.SIGINT, self._request_stop)
        signal.signal(signal.SIGTERM, self._request_stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Ignored under nohup.
            signal.signal(signal.SIGHUP, self._request_stop)

    def watch(self, process: Child | PrivateServer) -> None:
        self._watched.append(Watched(process, launched_at=time.monotonic()))

    def wait_for(self, condition: Callable[[], bool], what: str, seconds: float) -> None:
        """Supervises until a step of start-up is done."""
        deadline = time.monotonic() + seconds
        while not condition():
            self._round()
            for watched in self._watched:
                if watched.deaths >= DEATHS_AT_START:
                    raise StackError(f"{watched.process.name} keeps stopping as it starts.")
            if time.monotonic() > deadline:
                raise StackError(f"Gave up waiting for {what} after {seconds:g} seconds.")
        self._raise_if_stopping()

    def run_until_stopped(self) -> None:
        while True:
            self._round()

    def _round(self) -> None:
        time.sleep(POLL_SECONDS)
        self._notice_closed_terminal()
        self._raise_if_stopping()
        for watched in self._watched:
            watched.keep_alive()

    def _notice_closed_terminal(self) -> None:
        """Under `ssh -t host make up` only make gets the SIGHUP, and it does not pass it on."""
        try:
            self._in_foreground = os.tcgetpgrp(1) == os.getpgrp()
        except OSError:  # The output is not a terminal, or no longer one.
            if self._in_foreground:
                self._request_stop()

    def _raise_if_stopping(self) -> None:
        if self._stop_requested:
            raise StopRequested

    def _request_stop(self, *_: object) -> None:
        # Only set a flag. An exception could strike between spawning a process and recording it,
        # and a second Ctrl-C would cut the shutdown short.
        self._stop_requested = True
