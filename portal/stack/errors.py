class StackError(Exception):
    """The stack cannot start. The message tells the user why, and needs no traceback."""
