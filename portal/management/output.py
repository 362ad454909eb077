"""Keeping a command's standard output fit for a script to read."""

import contextlib
import sys

from portal.deployment import catalog


def load_graphs_quietly() -> None:
    """Load the graphs, sending anything that their files print to standard error."""
    with contextlib.redirect_stdout(sys.stderr):
        catalog()
