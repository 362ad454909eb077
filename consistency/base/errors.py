"""Why a request was turned down. Nothing was changed, and the message is for the caller."""


class Refused(Exception):
    pass


class Forbidden(Refused):
    """The caller may not do this."""


class NotFound(Refused):
    """The object does not exist, or belongs to another client."""


class Conflict(Refused):
    """The thread, run or question is not in a state that allows this."""


class Stale(Refused):
    """The state has changed since the caller read it."""


class Unavailable(Refused):
    """The request cannot be served at the moment."""


class Invalid(Refused):
    """The request itself is wrong."""
