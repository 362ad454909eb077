"""Why stored state and deployed code do not go together. In each case nothing was changed."""


class StateMismatch(Exception):
    """Equal causes have equal messages. Only a missing key in one may be a stored value."""


class SchemaDrift(StateMismatch):
    """The code has changed in a way that would lose or misread this thread's data."""


class MigrationFailed(StateMismatch):
    """A migration raised, cannot be applied safely, or left state that does not fit."""


class StateTooOld(StateMismatch):
    """The migrations that it needs have been removed from the chain."""


class StateTooNew(StateMismatch):
    """A later version of the graph wrote it."""


class UnknownInput(StateMismatch):
    """The graph would drop a key of the run's input, which only a worker could tell."""
