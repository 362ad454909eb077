"""The folder in which `up` keeps everything."""

import fcntl
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from portal.stack import ports
from portal.stack.errors import StackError


@dataclass(frozen=True, kw_only=True)
class Secrets:
    api_key: str = field(default_factory=lambda: "ilk_" + secrets.token_urlsafe(32))
    username: str = "admin"
    password: str = field(default_factory=lambda: secrets.token_hex(12))
    secret_key: str = field(default_factory=lambda: secrets.token_urlsafe(50))
    postgres_password: str = field(default_factory=lambda: secrets.token_hex(24))
    redis_password: str = field(default_factory=lambda: secrets.token_hex(24))


class DataDir:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second `up` out. The kernel drops the lock however this process ends."""
        if not self.path.exists():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.path / ".gitignore").write_text("*\n")
        with open(self.path / "up.lock", "a", opener=_private) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StackError(
                    f"Another `interlock up` is already running on {self.path}. "
                    "Stop it, or choose another folder with --data-dir."
                ) from None
            yield

    def secrets(self) -> Secrets:
        """The secrets are generated on first use, and stored in `secrets.json`."""
        kept = self.read("secrets.json")
        complete = asdict(Secrets()) | kept
        if complete != kept:
            self.write("secrets.json", complete)
        return Secrets(**complete)

    def port(self, name: str, web_port: int) -> int:
        """The port that `name` had last time if that is still free, else a new one."""
        kept = self.read("ports.json")
        port: int = kept.pop(name, None) or ports.free_port()
        while port in (web_port, *kept.values()) or not ports.is_free(port):
            port = ports.free_port()
        self.write("ports.json", {**kept, name: port})
        return port

    def read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_text()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError) as error:
            raise StackError(f"{self.path / name} is damaged: {error}") from None

    def write(self, name: str, content: dict[str, Any]) -> None:
        """A reader sees the whole file or none of it, also after a power cut."""
        unfinished = self.path / f"{name}.unfinished"
        with open(unfinished, "w", opener=_private) as file:
            print(json.dumps(content, indent=2), file=file, flush=True)
            os.fsync(file.fileno())
        unfinished.replace(self.path / name)

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
