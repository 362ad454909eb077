"""The Python processes that `up` runs: prepare, web, workers and the sandbox."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from portal.stack import processes

# All descendants inherit this variable, so it shows which data folder an orphan belongs to.
MARK_VARIABLE = "INTERLOCK_STACK_MARK"


def interlock(*arguments: str) -> list[str]:
    # -P keeps the current folder off sys.path, where a user's redis.py would shadow the real one.
    return [sys.executable, "-P", "-m", "portal", *arguments]


def marked_environment(data_dir: Path) -> dict[str, str]:
    return {
        "PYTHONUNBUFFERED": "1",
        **os.environ,
        MARK_VARIABLE: processes.mark_of(data_dir),
        "SPT_NOENV": "1",  # Where setproctitle is installed, Celery would overwrite the mark.
    }


def end_orphans(data_dir: Path) -> None:
    """Ends what any `up` on this folder left running. Call it only with the folder's lock."""
    mark = processes.mark_of(data_dir)
    marked = processes.find(lambda process: process.environ().get(MARK_VARIABLE) == mark)
    if marked:
        family = processes.find(lambda process: any(p in marked for p in process.parents()))
        processes.end(list({*marked, *family}), signal.SIGTERM, grace=5)


class Child:
    """A command in a process group of its own, so that Ctrl-C reaches only `up`."""

    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.name = name
        self.command = command
        self.environment = environment
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def exit_code(self) -> int | None:
        return self._process.poll() if self._process else None

    def launch(self, stdin: IO[bytes] | None = None, stdout: IO[bytes] | None = None) -> None:
        self._process = subprocess.Popen(
            self.command,
            stdin=stdin or subprocess.DEVNULL,
            stdout=stdout,
            env=self.environment,
            start_new_session=True,
        )

    def ask_to_stop(self) -> None:
        if self._process is not None:
            self._process.terminate()
            self._process.send_signal(signal.SIGCONT)  # A frozen process cannot act on SIGTERM.

    def stop(self) -> None:
        """Kills the process and all that is left of its group."""
        if self._process is not None:
            # macOS answers "not permitted" for a group that holds only zombies.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None


def stop_together(children: Sequence[Child], grace: float) -> None:
    def all_stopped() -> bool:
        for child in children:
            if not child.running:
                child.stop()  # Without delay: an unrelated process may get the empty group's id.
        return not any(child.running for child in children)

    for child in children:
        child.ask_to_stop()
    processes.wait_until(all_stopped, grace)
    for child in children:
        child.stop()
