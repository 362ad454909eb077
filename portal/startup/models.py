from django.db import models


class Writer(models.Model):
    """A process, and the encryption key with which it writes. The row outlasts it by a day."""

    id = models.UUIDField(primary_key=True)
    command = models.TextField()
    host = models.TextField()
    pid = models.IntegerField()
    # The key's id. Empty if it writes in the clear.
    key = models.TextField()
    seen_at = models.DateTimeField()

    class Meta:
        default_permissions = ()
