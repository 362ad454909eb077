"""Errors of the object store and of `ObjectStoreSaver`."""

from consistency.base.errors import Conflict, Unavailable
from consistency.base.values.errors import UnreadableValue


class CorruptObject(UnreadableValue):
    """An object is truncated, altered or missing."""


class ParentSuperseded(Conflict):
    """The thread has a newer checkpoint than the one that this run started from."""


class StoreUnavailable(Unavailable):
    """The object store did not answer, or refused."""


class UnsafeStore(Unavailable):
    """The object store ignores conditions, so two writers would overwrite each other."""
