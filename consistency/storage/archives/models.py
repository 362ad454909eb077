from django.db import models


class Archive(models.Model):
    """A folder in the object store. Its row comes first and goes last, so none is forgotten."""

    # The folder's name.
    id = models.UUIDField(primary_key=True)
    # Not a foreign key, since the row outlives an erased thread. None once it is of no more use.
    thread = models.BigIntegerField(null=True, unique=True)
    # While a restored thread's archive waits out its grace period, so that an erasure finds it.
    former_thread = models.BigIntegerField(null=True, db_index=True)
    # Names the encryption key: `payloads.prefix()`, in hex.
    sealed_with = models.TextField()
    # None while it holds a thread's only state. An upload must be done before this time.
    discard_at = models.DateTimeField(null=True, db_index=True)
