class FencedOut(BaseException):
    """The thread was taken from this worker. Not an `Exception`, so no node can swallow it."""
