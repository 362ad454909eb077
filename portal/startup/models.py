from django.db import models


class Writer(models.Model):
    """A process, and the encryption key that it writes with. Kept for a day after it ends."""

    id = models.UUIDField(primary_key=True)
    command = models.TextField()
    host = models.TextField()
    pid = models.IntegerField()
    # The key's id. Empty if the process does not encrypt.
    key = models.TextField()
    seen_at = models.DateTimeField()

    class Meta:
        default_permissions = ()
