"""Celery's Redis transport, made to read `REDIS_URL` as our other connections do.

Kombu's own URL parser checks no certificate, fails on options such as `protocol`, and splits a
password at a semicolon.
"""

from typing import Any

from django.conf import settings
from kombu.transport import redis as kombu_redis
from redis.connection import Connection, parse_url

TCP_ONLY = {"host", "port", "socket_keepalive", "socket_keepalive_options"}


class Channel(kombu_redis.Channel):
    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        options = parse_url(settings.REDIS_URL)
        # Kombu makes its connections from a subclass of this class.
        self.connection_class = options.pop("connection_class", Connection)
        params = super()._connparams(asynchronous) | options  # type: ignore[no-untyped-call]
        unused = TCP_ONLY if "path" in options else ()
        return {name: value for name, value in params.items() if name not in unused}


class Transport(kombu_redis.Transport):
    Channel = Channel
