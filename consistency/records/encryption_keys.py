from django.db import models

from consistency.base.encryption_keys import keyring

# A CTE's body. The key is empty for a process that does not encrypt.
NOTE_IN_USE = """
INSERT INTO consistency_keyinuse SELECT %(key)s::text WHERE %(key)s::text <> ''
ON CONFLICT DO NOTHING
"""


class KeyInUse(models.Model):
    """A key that some stored data may need. No process starts without it."""

    id = models.TextField(primary_key=True)


def forget_other_keys() -> None:
    """Call this after `rewrite_all`, if no process has used another key since that began."""
    writing = keyring().writing
    KeyInUse.objects.exclude(id=writing.id.hex() if writing else "").delete()
