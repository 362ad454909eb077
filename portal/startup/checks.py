"""Start-up checks. A process may start before Postgres, Redis or the tables are there, so a
background thread repeats each check that could not be made until the check can be made."""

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
from consistency.operations.reencrypt import check_keys
from portal.startup import writers
from portal.startup.supported import check_postgres, check_redis

logger = logging.getLogger(__name__)

Check = Callable[[], None]


@contextlib.contextmanager
def checked_and_recorded(command: str, *extra_checks: Check) -> Iterator[None]:
    """Check the servers, then keep a `Writer` row fresh while the command runs."""
    # `reencrypt` takes a connection with no name for a process of release 0.1.0.
    connection.settings_dict["OPTIONS"].setdefault("application_name", "interlock")
    record, has_ended = writers.WriterRow(command), threading.Event()
    # The two that write come last, so a process that a check refuses records nothing.
    on_postgres = [check_postgres, check_keys, *extra_checks, record.add]
    on_redis, on_postgres = _run_checks([check_redis]), _run_checks(on_postgres)

    def check_and_record() -> None:
        outage = Outage(logger, "Recording this process")
        while not has_ended.wait(writers.BEAT_EVERY):
            with outage.surviving(DatabaseDown, psycopg.errors.UndefinedTable):
                try:
                    on_postgres[:], on_redis[:] = _run_checks(on_postgres), _run_checks(on_redis)
                except Refused as refusal:
                    logger.critical("%s", refusal)
                    os._exit(1)  # No drain: this process's runs could only do harm.
                if not on_postgres:
                    run_sync(record.beat())

    threading.Thread(target=check_and_record, name="checks", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _run_checks(checks: list[Check]) -> list[Check]:
    """Run the checks in order until one finds its server not ready. Return the ones not passed."""
    left = list(checks)
    try:
        with contextlib.suppress(DatabaseError, Unavailable):
            while left:
                left[0]()
                del left[0]
    finally:
        if not connection.in_atomic_block:
            connection.close()  # A worker would otherwise keep this connection open for ever.
    return left
