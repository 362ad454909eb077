"""The changes that Interlock makes to LangGraph itself. See docs/architecture.md."""

from consistency.approvals.addressing import interrupt
from consistency.base.langgraph_internals.handled_errors import keep_handled_errors
from consistency.base.langgraph_internals.interrupts import replace_interrupt
from consistency.base.langgraph_internals.unsaved_subgraphs import allow_unsaved_subgraphs


def patch_langgraph() -> None:
    """Workers, web processes and `consistency.testing` all apply the same three patches."""
    replace_interrupt(interrupt)
    allow_unsaved_subgraphs()
    keep_handled_errors()
