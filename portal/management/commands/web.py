import contextlib
import gc
import resource
from argparse import ArgumentParser
from typing import Any

from django.conf import settings
from django.core.management import CommandError

from portal.api.server import serve
from portal.deployment import deployments
from portal.management.base import ServerCommand, add_config_option


class Command(ServerCommand):
    help = "Serve the API and the admin."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_config_option(parser)
        parser.add_argument("--host", default="127.0.0.1")
        parser.add_argument("--port", type=int, default=8000)

    def handle(self, *args: Any, host: str, port: int, **options: Any) -> None:
        if not settings.HAS_SECRET_KEY or len(settings.SECRET_KEY) < 32:
            raise CommandError(
                "Set INTERLOCK_SECRET_KEY to at least 32 random characters, the same for every "
                "web process. `openssl rand -hex 32` makes one."
            )
        from portal.asgi import application

        deployments()
        _allow_many_connections()
        gc.freeze()  # Objects from start-up are never freed, so the collector can skip them.
        serve(application, host, port)


def _allow_many_connections() -> None:
    """Each open stream is a descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS allows less than its hard limit says.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
