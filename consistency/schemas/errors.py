"""Errors for stored state that does not fit the deployed code. In each case nothing was changed."""


class StateMismatch(Exception):
    """The same cause gives the same message. It quotes no stored value, except a missing key."""


class SchemaDrift(StateMismatch):
    """The code has changed in a way that would lose or misread this thread's data."""


class MigrationFailed(StateMismatch):
    """A migration raised, cannot be applied safely, or left state that does not fit."""


class StateTooOld(StateMismatch):
    """The migrations that the stored state needs have been removed from the chain."""


class StateTooNew(StateMismatch):
    """A later version of the graph wrote the stored state."""


class UnknownInput(StateMismatch):
    """The graph would drop a key of the run's input, and only a worker could detect that."""
