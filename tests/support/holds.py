"""Threads and fences for tests that use the checkpointer without a worker."""

import itertools
import random
import uuid
from typing import Annotated, TypedDict

from django.db import connections
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, StateGraph
from psycopg import connect
from psycopg.rows import namedtuple_row

from consistency.base import payloads
from consistency.base.locks.fence import Fence
from consistency.storage.checkpoints.reader import CheckpointReader
from consistency.storage.checkpoints.saver import FencedSaver

NEW_THREAD = """
WITH client AS (INSERT INTO consistency_client (name) VALUES (gen_random_uuid()) RETURNING id)
INSERT INTO consistency_thread (client_id, thread_id, metadata)
SELECT id, 'thread', %s FROM client RETURNING id
"""
TAKE = """
UPDATE consistency_thread SET fence = nextval('consistency_fence') WHERE id = %s RETURNING fence
"""
TABLES = ("consistency_checkpoint", "consistency_pendingwrite", "consistency_blob")
HEAD = {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}

_connections = {}


def new_connection():
    params = connections["default"].get_connection_params()
    del params["cursor_factory"], params["context"]
    return connect(**params, autocommit=True, row_factory=namedtuple_row)


def sql(statement, *params):
    """Blocking, so that it works in sync and async tests alike."""
    name = connections["default"].settings_dict["NAME"]
    if name not in _connections:
        _connections[name] = new_connection()
    cursor = _connections[name].execute(statement, params or None)
    return cursor.fetchall() if cursor.description else None


def new_thread():
    return sql(NEW_THREAD, payloads.dump({}))[0].id


def take(thread, run_id=""):
    """Take the thread from whoever holds it."""
    return Fence(thread, sql(TAKE, thread)[0].fence, run_id)


class HoldsOnDemand(dict):
    """Creates and takes each thread when it is first named."""

    def __missing__(self, thread_id):
        self[thread_id] = take(new_thread())
        return self[thread_id]


class StoredThread:
    """A thread named "t", with a new checkpointer for each use as in production."""

    def __init__(self):
        self.key = new_thread()
        self.runs = []

    def saver(self):
        self.runs.append(str(uuid.uuid4()))
        return FencedSaver({"t": take(self.key, self.runs[-1])})

    def reader(self):
        return CheckpointReader({"t": Fence(self.key)})

    def writing(self, **configurable):
        return config_for(self.saver(), **configurable)

    def reading(self, **configurable):
        return config_for(self.reader(), **configurable)

    def rows(self, table):
        return sql(f"SELECT * FROM {table} WHERE thread_id = %s", self.key)

    def stored_bytes(self):
        return b"".join(row.data for table in TABLES for row in self.rows(table))

    def stray_blobs(self):
        """Blobs that nothing refers to, and references to blobs that are missing."""
        checkpoints, writes, blobs = map(self.rows, TABLES)
        wanted = {ref for row in (*checkpoints, *writes, *blobs) for ref in row.refs}
        return wanted ^ {blob.digest for blob in blobs}


def config_for(checkpointer, **configurable):
    place = {"thread_id": "t", "checkpoint_ns": "", "__pregel_checkpointer": checkpointer}
    return {"configurable": place | configurable}


async def put(saver, parent=None, checkpoint_id=None, **values):
    """Store a checkpoint with these values, and return its config."""
    checkpoint = empty_checkpoint()
    versions = dict.fromkeys(values, 1)
    checkpoint |= {"channel_values": values, "channel_versions": versions}
    checkpoint["id"] = checkpoint_id or checkpoint["id"]
    return await saver.aput(parent or HEAD, checkpoint, {"source": "loop", "step": 0}, versions)


async def head_values(thread):
    return (await thread.reader().aget_tuple(HEAD)).checkpoint["channel_values"]


def noise(seed, size=1024):
    return random.Random(seed).randbytes(size // 2).hex()


def one_node_graph(channel, node):
    """Its state is `items`, kept in this channel or under this reducer."""
    builder = StateGraph(TypedDict("State", {"items": Annotated[list, channel]}))
    return builder.add_node("node", node).add_edge(START, "node").compile()


def extend(state, writes):
    return [*state, *itertools.chain(*writes)]
