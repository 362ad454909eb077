import json
import os
import sys
from typing import Any

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import transaction

from consistency.records.principal import Scope
from portal.access.changes import record_creation
from portal.access.keys import digest_of, issue_key_to
from portal.access.models import ApiKey
from portal.deployment import catalog
from portal.management.base import ServerCommand, actor


class Command(ServerCommand):
    help = "The first step of `up`: check the graphs, migrate, and create the first login and key."

    def handle(self, *args: Any, **options: Any) -> None:
        secrets = json.load(sys.stdin)
        # Keep standard output for the report. A graph file, or a thread or program that it starts,
        # may print at any time, so everything else goes to standard error.
        report = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        graphs = catalog()
        call_command("migrate", verbosity=0, skip_checks=True)

        # An existing user or key is left alone, so a changed password or a revocation lasts.
        if not User.objects.filter(username=secrets["username"]).exists():
            with transaction.atomic():
                name, password = secrets["username"], secrets["password"]
                record_creation(actor(), User.objects.create_superuser(name, password=password))
        if not ApiKey.objects.filter(digest=digest_of(secrets["api_key"])).exists():
            key = ApiKey(name="interlock up", scopes=Scope.values)
            issue_key_to("default", key, actor(), secrets["api_key"])
        with report:
            json.dump({"graphs": list(graphs.graphs), "bundled": graphs.bundled}, report)
