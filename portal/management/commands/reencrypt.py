from typing import Any

from django.core.management import CommandError

from consistency.audit import log
from consistency.encryption.keys import keyring
from consistency.encryption.rotation import rewrite_all
from consistency.refusals import Unavailable
from consistency.values.errors import UnreadableValue
from portal.access.sessions import hash_stored_cookies
from portal.management.base import ServerCommand, actor


class Command(ServerCommand):
    help = "Rewrite all stored data under the first key of INTERLOCK_ENCRYPTION_KEYS."

    def handle(self, *args: Any, **options: Any) -> None:
        if keyring().writing:
            hash_stored_cookies()
        total = 0
        try:
            for count in rewrite_all():
                total += count
                if self.stderr.isatty():
                    self.stderr.write(f"\r{total:,}", str, ending="")
        except (UnreadableValue, Unavailable) as error:
            raise CommandError(f"Stopped, so keep all the keys. {error}") from error
        log.record_with_orm(actor(), "data.reencrypted", "all data", values=total)
        self.stdout.write(f"Rewrote {total:,} values. No other key is needed any more.")
