from argparse import ArgumentParser, ArgumentTypeError
from datetime import timedelta
from typing import Any

from django.contrib.auth.models import User
from django.core.management import CommandError
from django.utils import timezone

from consistency.records.principal import Scope
from portal.access.keys import issue_key_to, revoke_keys
from portal.access.models import ApiKey, default_scopes
from portal.management.base import ServerCommand, actor


class Command(ServerCommand):
    help = "Create, list and revoke API keys."

    def add_arguments(self, parser: ArgumentParser) -> None:
        verbs = parser.add_subparsers(dest="verb", required=True)
        create = verbs.add_parser("create", help="create a key, and print it this one time")
        create.add_argument("client", help="the client's name; a new name makes a new client")
        create.add_argument("--scopes", nargs="+", choices=Scope.values, default=default_scopes())
        create.add_argument("--name", default="", help="what the key is for")
        create.add_argument("--owner", metavar="USER", help="cannot approve this key's actions")
        create.add_argument("--days", type=_days, help="days until it expires (default: never)")
        verbs.add_parser("list")
        verbs.add_parser("revoke").add_argument("prefix", help="the key's prefix, from `list`")

    def handle(self, *args: Any, verb: str, **options: Any) -> None:
        if verb == "create":
            owner = None if options["owner"] is None else _active_user(options["owner"])
            key = ApiKey(name=options["name"], scopes=options["scopes"], owner=owner)
            key.expires_at = options["days"] and timezone.now() + options["days"]
            self.stdout.write(issue_key_to(options["client"], key, actor()))
        elif verb == "revoke":
            if not revoke_keys(ApiKey.objects.filter(prefix=options["prefix"][:12]), actor()):
                raise CommandError("No active key has that prefix.")
        else:
            for key in ApiKey.objects.select_related("client", "owner").order_by("id"):
                scopes = ",".join(key.scopes) if key.status == "active" else key.status
                columns = [key.prefix, key.client, scopes, key.name, key.owner or ""]
                self.stdout.write("\t".join(map(str, columns)))


def _days(text: str) -> timedelta:
    if not (text.strip().isdecimal() and 1 <= int(text) <= 36_500):
        raise ArgumentTypeError("give a whole number of days, from 1 to 36500")
    return timedelta(days=int(text))


def _active_user(name: str) -> User:
    if not (user := User.objects.filter(username=name).first()):
        raise CommandError(f"There is no user {name!r}.")
    if not user.is_active:
        raise CommandError(f"{name} is deactivated, so the key would not work.")
    return user
