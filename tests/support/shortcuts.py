"""A pytest plugin for what one run shares to save time: a fork server, and a Postgres to copy.

Benchmarks, `make chaos` and `pytest --no-shortcuts` go without.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

from tests.support import forking

# How the processes that pytest starts find them.
VARIABLE = "TEST_SHORTCUTS"
FRESH_INTERLOCK = [sys.executable, "-P", "-m", "portal"]


def pytest_addoption(parser):
    parser.addoption(
        "--no-shortcuts",
        action="store_true",
        help="start each process and each Postgres from nothing, with production's settings",
    )


def pytest_load_initial_conftests(early_config):
    if folder() or early_config.known_args_namespace.no_shortcuts:
        return
    stack = contextlib.ExitStack()
    early_config.add_cleanup(stack.close)
    os.environ[VARIABLE] = stack.enter_context(tempfile.TemporaryDirectory())
    if sys.platform == "linux":  # The system libraries of macOS do not survive a fork.
        stack.enter_context(forking.fork_server(folder() / "forks"))


def folder():
    return Path(os.environ[VARIABLE]) if VARIABLE in os.environ else None


def interlock():
    """The start of a command line that runs `interlock`."""
    if folder() and (folder() / "forks").exists():
        return forking.client_command(folder() / "forks")
    return FRESH_INTERLOCK
