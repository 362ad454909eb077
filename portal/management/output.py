"""Keeping a command's standard output fit for a script to read."""

import contextlib
import sys

from portal.deployment import catalog


def load_graphs_aside() -> None:
    """What graph files print as they load goes to standard error."""
    with contextlib.redirect_stdout(sys.stderr):
        catalog()
