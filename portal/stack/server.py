"""What the private Postgres and Redis have in common."""

import subprocess
from abc import ABC, abstractmethod
from pathlib import Path
from typing import IO

from portal.stack import ports, processes
from portal.stack.errors import StackError

# Long, because Postgres replays its log after a crash. A server that exits is noticed at once.
START_SECONDS = 300


class PrivateServer(ABC):
    """A server on loopback that has `folder` to itself. It can be restarted on the same port."""

    name: str

    def __init__(self, folder: Path, password: str, port: int) -> None:
        self.folder = folder.absolute()
        self.password = password
        self.port = port
        self.log = self.folder / f"{self.name.lower()}.log"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    @abstractmethod
    def url(self) -> str: ...

    @property
    def pid(self) -> int:
        if self._process is None:
            raise StackError(f"{self.name} has not been started.")
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Returns once the server answers. First stops any old server on this folder."""
        self.launch()
        try:
            if not processes.wait_until(self.is_ready, START_SECONDS):
                raise self._failure(f"did not answer within {START_SECONDS} seconds")
        except BaseException:
            self.stop()
            raise

    def launch(self) -> None:
        """Like `start`, but does not wait for an answer."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.stop()
        if not ports.is_free(self.port):
            raise StackError(f"{self.name} cannot start: port {self.port} is in use.")
        with self.log.open("ab") as log:
            self._process = self._spawn(log)

    def is_ready(self) -> bool:
        """Whether the launched server answers yet. Raises if it has exited."""
        if not self.running:
            raise self._failure("stopped while starting")
        return self._answers()

    def stop(self) -> None:
        """Ends the server on this folder, even if it is frozen or an earlier `up` started it."""
        if self.folder.exists():
            self._end_processes()
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _failure(self, what: str) -> StackError:
        last_lines = self.log.read_text(errors="replace").strip().splitlines()[-4:]
        return StackError("\n  ".join([f"{self.name} {what}. The end of {self.log}:", *last_lines]))

    @abstractmethod
    def _spawn(self, log: IO[bytes]) -> subprocess.Popen[bytes]:
        """Spawns in a new session, so that Ctrl-C cannot stop the server before its clients."""

    @abstractmethod
    def _answers(self) -> bool: ...

    @abstractmethod
    def _end_processes(self) -> None: ...
