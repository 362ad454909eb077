"""Web and workers may start before their servers, or before the tables. A check that cannot be
made at the start is made as soon as it can."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator

import psycopg
from django.db import DatabaseError, connection

from consistency.base.connections.loops import run_sync
from consistency.base.connections.outages import Outage
from consistency.base.connections.postgres import DatabaseDown
from consistency.base.errors import Refused, Unavailable
from consistency.operations.reencrypt import check_keys, note_key_in_use
from portal.startup import writers
from portal.startup.supported import check_postgres, check_redis

logger = logging.getLogger(__name__)

Check = Callable[[], None]


@contextlib.contextmanager
def checked_and_recorded(command: str, *further: Check) -> Iterator[None]:
    """For as long as a command runs. It records nothing if a check refuses at the start."""
    # See `writers.NAMELESS`.
    connection.settings_dict["OPTIONS"].setdefault("application_name", "interlock")
    record, has_ended = writers.WriterRow(command), threading.Event()
    on_postgres = [check_postgres, check_keys, *further, note_key_in_use, record.add]
    on_redis, on_postgres = _left_of([check_redis]), _left_of(on_postgres)

    def keep_up() -> None:
        outage = Outage(logger, "Recording this process")
        while not has_ended.wait(writers.BEAT_EVERY):
            with outage.surviving(DatabaseDown, psycopg.errors.UndefinedTable):
                try:
                    on_postgres[:], on_redis[:] = _left_of(on_postgres), _left_of(on_redis)
                except Refused as refusal:
                    logger.critical("%s", refusal)
                    os._exit(1)  # At once, since its runs could only do harm.
                if not on_postgres:
                    run_sync(record.beat())

    threading.Thread(target=keep_up, name="checks", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _left_of(checks: list[Check]) -> list[Check]:
    """Make them in order, up to the first that its server is not ready for."""
    left = list(checks)
    try:
        with contextlib.suppress(DatabaseError, Unavailable):
            while left:
                left[0]()
                del left[0]
    finally:
        if not connection.in_atomic_block:
            connection.close()  # A worker would hold it for good.
    return left
