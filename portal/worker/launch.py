"""Starting a worker process with this process's original environment and working folder."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NoReturn


class Launch:
    """Create this object before the graphs are loaded.

    A project's `.env` may name a `DATABASE_URL` of its own, and its code may change the working
    folder. A process that inherited either would use other servers or other graphs.
    """

    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._folder = Path.cwd()

    def start(self, *arguments: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-m", "portal", *arguments]
        return subprocess.Popen(command, env=self._environment, cwd=self._folder)

    def replace_this_process(self) -> NoReturn:
        os.chdir(self._folder)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self._environment)
