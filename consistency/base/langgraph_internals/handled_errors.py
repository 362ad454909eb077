"""Keeps LangGraph from mistaking a question or a failure for an error that it has handled.

LangGraph remembers handled errors by `id()` alone. Once one is freed, a later exception may get its
address and be swallowed, and the run would go on as if that node had finished. This patch keeps the
handled errors alive until the run ends.
"""

from typing import Any

from consistency.base.langgraph_internals.names import PregelRunner

_commit = PregelRunner.commit


def _commit_and_keep(self: PregelRunner, task: Any, exception: BaseException | None) -> None:
    _commit(self, task, exception)
    if id(exception) in self._handled_exception_ids:
        vars(self).setdefault("_kept_errors", []).append(exception)


def keep_handled_errors() -> None:
    PregelRunner.commit = _commit_and_keep  # type: ignore[method-assign]
