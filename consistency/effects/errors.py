class NotPerformed(Exception):
    """Raise this from an effect that certainly did nothing, so that it may be tried again."""


class OutcomeUnknown(BaseException):
    """An effect may or may not have happened. The run ends, and an operator settles it.

    Not an `Exception`, so that no `except Exception`, retry policy or tool-error handler takes it
    for a failure. Catching it anyway is no use: the run can store nothing more.
    """


class EffectError(RuntimeError):
    """An effect was not attempted, because it could not have been protected."""
