from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from consistency.models import Client
from portal.access.keys import issue_key, revoke_keys
from portal.access.models import ApiKey, Scope, default_scopes
from portal.management.base import ServerCommand


class Command(ServerCommand):
    help = "Create, list and revoke API keys."

    def add_arguments(self, parser: ArgumentParser) -> None:
        verbs = parser.add_subparsers(dest="verb", required=True)
        create = verbs.add_parser("create", help="print a new key, this once")
        create.add_argument("client", help="the client's name; a new name makes a new client")
        create.add_argument("--scopes", nargs="+", choices=Scope.values, default=default_scopes())
        create.add_argument("--name", default="", help="what the key is for")
        verbs.add_parser("list")
        verbs.add_parser("revoke").add_argument("prefix", help="as `list` shows it")

    def handle(self, *args: Any, verb: str, **options: Any) -> None:
        if verb == "create":
            client, _ = Client.objects.get_or_create(name=options["client"])
            key = ApiKey(client=client, name=options["name"], scopes=options["scopes"])
            self.stdout.write(issue_key(key))
        elif verb == "revoke":
            if not revoke_keys(ApiKey.objects.filter(prefix=options["prefix"][:12])):
                raise CommandError("No active key has that prefix.")
        else:
            for key in ApiKey.objects.select_related("client").order_by("id"):
                scopes = "revoked" if key.revoked_at else ",".join(key.scopes)
                self.stdout.write(f"{key.prefix}\t{key.client}\t{scopes}\t{key.name}")
