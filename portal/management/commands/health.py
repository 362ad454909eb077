import socket
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.core.management import CommandError
from django.db.models.functions import Now

from consistency.models import Worker
from portal.management.base import ServerCommand


class Command(ServerCommand):
    help = "Exit with 0 if a worker on this host is alive. For a container's health check."

    def handle(self, *args: Any, **options: Any) -> None:
        lately = Now() - timedelta(seconds=settings.INTERLOCK_LEASE_SECONDS)
        if not Worker.objects.filter(host=socket.gethostname(), heartbeat_at__gt=lately).exists():
            raise CommandError("No worker on this host has a recent heartbeat.")
