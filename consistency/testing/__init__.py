"""Run a graph that has protected effects in plain pytest, with no server, and crash it."""

from consistency.testing.crashes import CrashReport, check_crashes
from consistency.testing.thread import LocalThread, RecordedEffect

__all__ = ["CrashReport", "LocalThread", "RecordedEffect", "check_crashes"]
