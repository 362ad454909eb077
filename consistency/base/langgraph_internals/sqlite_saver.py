"""Reading a file with LangGraph's `SqliteSaver`, without changing the file."""

from typing import Any


def skip_setup(saver: Any) -> None:
    """`setup()` would switch the file's journal mode, and add a column that older files lack."""
    saver.is_setup = True
    columns = [row[1] for row in saver.conn.execute("PRAGMA table_info(writes)")]
    saver._has_task_path = "task_path" in columns
