"""The places that threads are imported from. None of them is written to."""

import asyncio
import importlib
import pkgutil
import sqlite3
from collections.abc import AsyncIterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    closing,
)
from dataclasses import dataclass
from inspect import isawaitable
from pathlib import Path
from typing import Any

import psycopg
from langgraph.checkpoint.base import BaseCheckpointSaver
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

from consistency.base.errors import Invalid
from consistency.base.langgraph_internals.sqlite_saver import skip_setup
from consistency.operations.threads.converting import Saver, has_async_reads

SUFFIX = ".thread"
THREAD_IDS = "SELECT DISTINCT thread_id FROM checkpoints ORDER BY 1"


@dataclass
class Source:
    # Thread ids, or the paths of exported files.
    names: list[str]
    # None for exported files.
    saver: Saver | None = None


@asynccontextmanager
async def opened(source: str, only: list[str]) -> AsyncIterator[Source]:
    async with AsyncExitStack() as stack:
        try:
            found = await _open(source.strip(), only, stack)
        except (OSError, sqlite3.Error, psycopg.OperationalError) as error:
            raise Invalid(f"Cannot read the source: {error}") from error
        except psycopg.errors.UndefinedTable:
            raise Invalid("The source has no table `checkpoints` on its search path.") from None
        except psycopg.Error as error:
            # The error's text may quote the URL, including its password.
            raise Invalid(f"Cannot read the source: {type(error).__name__}.") from None
        yield found


async def _open(source: str, only: list[str], stack: AsyncExitStack) -> Source:
    scheme, is_url, rest = source.partition("://")
    if is_url and scheme.partition("+")[0] in ("postgres", "postgresql"):
        return _open_postgres(f"postgresql://{rest}", only, stack)
    if is_url and scheme != "sqlite":
        raise Invalid(f"Cannot import from {scheme}://. Give that checkpointer as module:name.")
    path = Path(rest.removeprefix("/") if is_url else source).expanduser()
    if path.is_dir() or path.suffix == SUFFIX:
        if only:
            raise Invalid("To import one exported thread, name its file instead of --thread.")
        files = sorted(path.glob(f"*{SUFFIX}")) if path.is_dir() else [path]
        return Source(list(map(str, files)))
    if path.is_file():
        address = f"{path.resolve().as_uri()}?mode=ro"
        lite = sqlite3.connect(address, uri=True, check_same_thread=False)
        ids = [row[0] for row in stack.enter_context(closing(lite)).execute(THREAD_IDS)]
        saver = _langgraph_saver("sqlite", "SqliteSaver")(lite)
        skip_setup(saver)
        return Source(only or ids, saver)
    if is_url or ":" not in source:
        raise Invalid(f"There is no file or folder {path}.")
    saver = await _by_import_path(source, stack)
    return Source(only or await _thread_ids(saver), saver)


def _open_postgres(url: str, only: list[str], stack: AsyncExitStack) -> Source:
    """Uses no session settings or prepared statements, which PgBouncer would leak to others."""

    def read_only(connection: psycopg.Connection[Any]) -> None:
        connection.read_only = True  # Each transaction begins with READ ONLY.

    saver_class = _langgraph_saver("postgres", "PostgresSaver")
    # Not from the pool, which would hide why it cannot connect.
    with psycopg.connect(url) as connection:
        read_only(connection)
        ids = [row[0] for row in connection.execute(THREAD_IDS)]
    # Given a pool, the saver ends its transaction after each read.
    options = {"prepare_threshold": None, "row_factory": dict_row}
    pool = ConnectionPool(url, kwargs=options, configure=read_only, min_size=1, open=False)
    return Source(only or ids, saver_class(stack.enter_context(pool)))


def _langgraph_saver(package: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"langgraph.checkpoint.{package}"), name)
    except ImportError:
        raise Invalid(f"Install langgraph-checkpoint-{package}, which reads this source.") from None


async def _by_import_path(source: str, stack: AsyncExitStack) -> Saver:
    """A checkpointer, a graph that has one, or a function or context manager that gives either."""
    try:
        found = pkgutil.resolve_name(source)
    except (ImportError, AttributeError, ValueError) as error:
        raise Invalid(f"Cannot import {source}: {error}") from error
    found = found() if callable(found) else found
    found = await found if isawaitable(found) else found
    if not isinstance(found, BaseCheckpointSaver):
        if isinstance(found, AbstractAsyncContextManager):
            found = await stack.enter_async_context(found)
        elif isinstance(found, AbstractContextManager):
            found = stack.enter_context(found)
    saver = getattr(found, "checkpointer", found)
    if not isinstance(saver, BaseCheckpointSaver):
        raise Invalid(f"{source} gives a {type(found).__name__}, which is not a checkpointer.")
    return saver


async def _thread_ids(saver: Saver) -> list[str]:
    """A LangGraph checkpointer cannot list threads, so this goes through all its checkpoints."""
    if has_async_reads(saver):
        ids = {each.config["configurable"]["thread_id"] async for each in saver.alist(None)}
    else:
        ids = await asyncio.to_thread(
            lambda: {each.config["configurable"]["thread_id"] for each in saver.list(None)}
        )
    return sorted(ids, key=str)
