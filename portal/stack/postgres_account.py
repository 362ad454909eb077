"""Runs Postgres's programs, which refuse to run as root, under an account that they accept."""

import os
import pwd
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from portal.stack.errors import StackError


def account() -> pwd.struct_passwd | None:
    """The account to switch to, or None if the current one will do."""
    if os.geteuid() != 0:
        return None
    for name in ("postgres", "nobody"):
        with suppress(KeyError):
            return pwd.getpwnam(name)
    raise StackError("Postgres cannot run as root, and there is no `postgres` or `nobody` account.")


def hand_over(data: Path) -> None:
    """Makes the account the owner of a folder that is new, or that root has copied or restored."""
    user = account()
    if user is None or data.stat().st_uid == user.pw_uid:
        return
    # The folder itself goes last, so that an interrupted hand-over is repeated.
    for path in [*data.rglob("*"), data]:
        os.chown(path, user.pw_uid, user.pw_gid, follow_symlinks=False)


def spawn(
    command: Sequence[str | Path], data: Path, log: IO[bytes], stdin: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    """Starts `command -D data`, even if the account may not enter the folders above `data`.

    Postgres makes its data path absolute, so a working directory does not get it past a folder
    such as /root. An inherited descriptor does: Linux resolves /proc/self/fd/N straight to the
    open folder. That takes no mount, no capability and no change to any folder above.
    """
    user = account()
    if user and stdin:
        os.fchown(stdin.fileno(), user.pw_uid, user.pw_gid)  # So that /dev/stdin can be opened.
    descriptor = os.open(data, os.O_RDONLY | os.O_DIRECTORY)
    shortcut = Path(f"/proc/self/fd/{descriptor}")
    try:
        return subprocess.Popen(
            [*command, "-D", shortcut if user and shortcut.exists() else data],
            stdin=stdin or subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[descriptor],
            cwd="/",
            env={"LC_ALL": "C", "PATH": os.defpath},  # None of our secrets, PG* or locale.
            user=user.pw_uid if user else None,
            group=user.pw_gid if user else None,
            extra_groups=[] if user else None,
            start_new_session=True,
        )
    finally:
        os.close(descriptor)
