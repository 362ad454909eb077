from django.db import models


class Archive(models.Model):
    """A folder in the object store. The row is added before the folder and deleted after it."""

    # The folder's name.
    id = models.UUIDField(primary_key=True)
    # Not a foreign key, since the row outlives an erased thread. None once no thread needs it.
    thread = models.BigIntegerField(null=True, unique=True)
    # Set during the grace period after a restore, so that erasing the thread finds the archive.
    former_thread = models.BigIntegerField(null=True, db_index=True)
    # Names the encryption key: `payloads.prefix()`, in hex.
    sealed_with = models.TextField()
    # None while the archive holds a thread's only state. An upload must end before this time.
    discard_at = models.DateTimeField(null=True, db_index=True)
