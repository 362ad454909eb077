from functools import cached_property
from typing import Any

from django.core.management import CommandError

from consistency.base.encryption_keys import keyring
from consistency.base.errors import Unavailable
from consistency.base.values.errors import UnreadableValue
from consistency.operations.reencrypt import rewrite_all
from consistency.records.audit import log
from portal.access.sessions import hash_stored_cookies
from portal.management.base import ServerCommand, actor
from portal.startup.writers import OtherWriters


class Command(ServerCommand):
    help = "Rewrite all stored data under the first key of INTERLOCK_ENCRYPTION_KEYS."

    def check_database(self) -> None:
        _ = self.other_writers

    def handle(self, *args: Any, **options: Any) -> None:
        others = self.other_writers
        if keyring().writing:
            hash_stored_cookies()
        total = 0
        try:
            for count in rewrite_all():
                others.refuse_if_alive()  # A live writer could keep this loop going for ever.
                total += count
                if self.stderr.isatty():
                    self.stderr.write(f"\r{total:,}", str, ending="")
        except (UnreadableValue, Unavailable) as error:
            raise CommandError(f"Stopped, so keep all the keys. {error}") from error
        others.forget_with_their_keys()
        log.record_with_orm(actor(), "data.reencrypted", "all data", values=total)
        self.stdout.write(f"Rewrote {total:,} values. No other key is needed any more.")

    @cached_property
    def other_writers(self) -> OtherWriters:
        """The processes with another key. The first use waits to see that none is alive."""
        others = OtherWriters()
        others.wait_until_silent()
        return others
