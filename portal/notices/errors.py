"""The error for a failed try to deliver a notice."""


class NotDelivered(Exception):
    """Its message goes into the delivery log, so it must hold no secret."""

    def __init__(self, message: str, *, is_final: bool = False, retry_after: int = 0) -> None:
        super().__init__(message)
        self.is_final, self.retry_after = is_final, retry_after
