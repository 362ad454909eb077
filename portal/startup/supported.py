"""Refusing an unsupported Postgres or Redis at start-up, where Interlock would fail later."""

import contextlib
from typing import Any

from django.conf import settings
from django.db import NotSupportedError, connection
from redis import Redis, exceptions

from consistency.base.connections.outages import cause_of
from consistency.base.connections.redis import TIMEOUT
from consistency.base.errors import Invalid, Unavailable

OLDEST_POSTGRES = 14
OLDEST_REDIS = 6, 2
# Fails without Lua scripts, without Redis 6.2's exclusive ranges, or on a cluster (two key slots).
PROBE = "return redis.call('XRANGE', KEYS[1], '(0-0', '+')"
PROBE_KEYS = "interlock:probe:a", "interlock:probe:b"
TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.MasterDownError,
    exceptions.OutOfMemoryError,
    exceptions.ReadOnlyError,
)


def check_postgres() -> None:
    # Django refuses an old version once it has connected, with a traceback.
    with contextlib.suppress(NotSupportedError):
        connection.ensure_connection()
    reported = connection.connection.info.parameter_status
    if connection.connection.info.server_version < OLDEST_POSTGRES * 10_000:
        raise Invalid(
            f"DATABASE_URL names Postgres {reported('server_version').split()[0]}. "
            f"Interlock needs Postgres {OLDEST_POSTGRES} or later."
        )
    if (encoding := reported("server_encoding")) != "UTF8":
        raise Invalid(
            f"DATABASE_URL names a database in the encoding {encoding}. Interlock needs UTF-8: "
            "CREATE DATABASE interlock TEMPLATE template0 ENCODING 'UTF8'."
        )


def check_redis() -> None:
    """Raises `Unavailable` if Redis cannot answer yet, and `Invalid` if it is not supported."""
    try:
        _check_server_info(_server_info())
        with _client() as client:
            client.eval(PROBE, len(PROBE_KEYS), *PROBE_KEYS)
    except (exceptions.RedisError, ValueError, TypeError) as error:
        cause = cause_of(error).rstrip(". ")
        if isinstance(error, TRANSIENT_ERRORS) or cause.startswith("BUSY"):
            raise Unavailable(cause) from None
        if isinstance(error, exceptions.ClusterError | exceptions.ClusterCrossSlotError) or (
            "cluster mode" in cause
        ):
            raise _not_one_server("Cluster") from None
        raise Invalid(f"Cannot use the Redis at REDIS_URL: {cause}.") from None


def _server_info() -> Any:
    """Empty if the Redis user may not run INFO. Uses RESP2, since an old server lacks RESP3."""
    with contextlib.suppress(exceptions.ResponseError), _client(protocol=2) as client:
        return client.info("server")
    return {}


def _check_server_info(server: dict[str, Any]) -> None:
    mode = server.get("redis_mode") or server.get("server_mode")  # The second is Valkey's.
    if mode in ("cluster", "sentinel"):
        raise _not_one_server(mode.title())
    version = str(server.get("redis_version", ""))
    if version and tuple(map(int, version.split(".")[:2])) < OLDEST_REDIS:
        oldest = ".".join(map(str, OLDEST_REDIS))
        raise Invalid(f"REDIS_URL names Redis {version}. Interlock needs Redis {oldest} or later.")


def _not_one_server(kind: str) -> Invalid:
    return Invalid(
        f"REDIS_URL names a Redis {kind}, which Interlock does not support. "
        "Give the address of one primary, with cluster mode off."
    )


def _client(**options: Any) -> Redis:
    return Redis.from_url(
        settings.REDIS_URL, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT, **options
    )
