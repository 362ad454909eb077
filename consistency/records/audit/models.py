from django.db import models
from django.db.models.functions import Now


class AuditEntry(models.Model):
    """It names its thread and client in text, and so outlives them. A trigger refuses changes."""

    at = models.DateTimeField(db_default=Now())
    actor = models.TextField()
    event = models.TextField()
    # What it happened to, such as "action 12".
    subject = models.TextField(db_index=True)
    client = models.TextField()
    thread_id = models.TextField()
    # Of the salted detail, which can therefore be erased without breaking the chain.
    detail_digest = models.BinaryField()
    # Of all the fields above but the time, which the link adds.
    digest = models.BinaryField()

    class Meta:
        verbose_name_plural = "audit entries"


class AuditDetail(models.Model):
    """What the actor saw, and what was there before and after, as JSON."""

    entry = models.OneToOneField(
        AuditEntry, models.DO_NOTHING, primary_key=True, related_name="detail"
    )
    salt = models.BinaryField()
    data = models.BinaryField()


class AuditLink(models.Model):
    """An entry's place in the chain.

    A trigger adds it as the entry's transaction commits, so that transactions queue for the chain
    only then, and not for as long as they are open.
    """

    position = models.BigIntegerField(primary_key=True)
    entry = models.OneToOneField(AuditEntry, models.DO_NOTHING, related_name="link")
    # SHA-256 of the hash before, the entry's digest, and its time in microseconds as 8 bytes.
    hash = models.BinaryField()
