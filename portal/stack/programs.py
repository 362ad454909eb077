"""Finds the system's Postgres and Redis, which packagers often keep off PATH."""

import os
import re
import shutil
from pathlib import Path

from portal.stack.errors import StackError

POSTGRES_FOLDERS = [
    "usr/lib/postgresql/*/bin",  # Debian, Ubuntu
    "usr/pgsql-*/bin",  # Fedora, with the Postgres project's own packages
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
    "home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
]
COMMON_FOLDERS = ["usr/bin", "usr/local/bin", "opt/homebrew/bin", "home/linuxbrew/.linuxbrew/bin"]
ROOT = Path("/")


def postgres_folder(major: str | None = None) -> Path:
    """The folder with `initdb` and `postgres`: preferably of the major version `major`."""
    versioned = [folder for pattern in POSTGRES_FOLDERS for folder in ROOT.glob(pattern)]
    versioned.sort(key=_version, reverse=True)
    # Data can be opened only by the major version that wrote it.
    matching = [folder for folder in versioned if str(_version(folder)) == major]
    for folder in [*matching, *_path(), *versioned, *_common()]:
        if shutil.which("initdb", path=folder) and shutil.which("postgres", path=folder):
            return folder
    raise StackError(
        "Postgres is not installed. Install it (`apt-get install postgresql`, "
        "`dnf install postgresql-server` or `brew install postgresql@17`), or set DATABASE_URL."
    )


def redis_server() -> Path:
    for name in ("redis-server", "valkey-server"):  # Fedora ships Valkey in place of Redis.
        for folder in [*_path(), *_common()]:
            if shutil.which(name, path=folder):
                return folder / name
    raise StackError(
        "Redis is not installed. Install it (`apt-get install redis-server`, "
        "`dnf install valkey` or `brew install redis`), or set REDIS_URL."
    )


def _path() -> list[Path]:
    return [Path(folder).absolute() for folder in os.get_exec_path() if folder]


def _common() -> list[Path]:
    return [ROOT / folder for folder in COMMON_FOLDERS]


def _version(folder: Path) -> int:
    digits = re.search(r"\d+", folder.parent.name)
    return int(digits.group()) if digits else 0
