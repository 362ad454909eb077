"""Facts that LangGraph gives only in the wording of its errors."""

import re


def is_from_task(error: BaseException) -> bool:
    """Whether a node or an edge raised the error, rather than LangGraph's own loop."""
    return any(note.startswith("During task with name") for note in getattr(error, "__notes__", ()))


def conflicting_field(error: BaseException) -> str | None:
    """The field without a reducer that several tasks wrote in one step, if that is the error."""
    match = re.match(r"At key '(.*)': .*(?:one value per step|only one value)", str(error))
    return match[1] if match else None
