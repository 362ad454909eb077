"""Every private LangGraph name that we rely on, so that an upgrade breaks in one place."""

from langgraph._internal._constants import (
    CONFIG_KEY_CHECKPOINTER,
    CONFIG_KEY_NODE_FINISHED,
    CONFIG_KEY_SCRATCHPAD,
    CONFIG_KEY_SEND,
    ERROR,
    INTERRUPT,
    NULL_TASK_ID,
    RESUME,
)
from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.checkpoint.serde.types import _Transcript as Transcript
from langgraph.checkpoint.serde.types import _TranscriptEntry as TranscriptEntry
from langgraph.checkpoint.serde.types import _TranscriptRef as TranscriptRef
from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite

__all__ = [
    "CONFIG_KEY_CHECKPOINTER",
    "CONFIG_KEY_NODE_FINISHED",
    "CONFIG_KEY_SCRATCHPAD",
    "CONFIG_KEY_SEND",
    "ERROR",
    "INTERRUPT",
    "NULL_TASK_ID",
    "RESUME",
    "DeltaSnapshot",
    "Transcript",
    "TranscriptEntry",
    "TranscriptRef",
    "TranscriptWrite",
]
