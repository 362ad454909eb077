"""Every private LangGraph name that we rely on, so that an upgrade breaks in one place."""

# mypy: implicit-reexport

from langgraph._internal._constants import (
    CONFIG_KEY_CHECKPOINTER,
    CONFIG_KEY_NODE_FINISHED,
    CONFIG_KEY_REPLAY_STATE,
    CONFIG_KEY_RESUMING,
    CONFIG_KEY_SCRATCHPAD,
    CONFIG_KEY_SEND,
    CONFIG_KEY_TASK_ID,
    ERROR,
    ERROR_SOURCE_NODE,
    INTERRUPT,
    NO_WRITES,
    NULL_TASK_ID,
    PREVIOUS,
    PULL,
    PUSH,
    RESUME,
    RETURN,
    TASKS,
)
from langgraph._internal._typing import MISSING
from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.checkpoint.serde.types import _Transcript as Transcript
from langgraph.checkpoint.serde.types import _TranscriptEntry as TranscriptEntry
from langgraph.checkpoint.serde.types import _TranscriptRef as TranscriptRef
from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite
from langgraph.pregel._algo import _xxhash_str as hash_task
from langgraph.pregel._algo import task_path_str
from langgraph.pregel._checkpoint import _replay as replay_channel
from langgraph.pregel._io import map_command
from langgraph.pregel._loop import PregelLoop
from langgraph.pregel._runner import PregelRunner
from langgraph.pregel._write import ChannelWrite, ChannelWriteTupleEntry
from langgraph.types import _interrupt_id as interrupt_id_of

# In a checkpoint's metadata.
DELTA_COUNTERS = "counters_since_delta_snapshot"
# How the channels that trigger a node are named.
BRANCH, JOIN = "branch:to:", "join:"
# The only channel of a state that is one value rather than a dict.
ROOT = "__root__"
# The channel classes whose values are rebuilt from all the writes to them.
REPLAYED_CHANNELS = ("DeltaChannel", "TranscriptChannel")
