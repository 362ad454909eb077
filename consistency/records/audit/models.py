from django.db import models
from django.db.models.functions import Now


class AuditEntry(models.Model):
    """Names its thread and client as text, so that it outlives them. A trigger refuses changes."""

    at = models.DateTimeField(db_default=Now())
    actor = models.TextField()
    event = models.TextField()
    # What the event happened to, such as "action 12".
    subject = models.TextField(db_index=True)
    client = models.TextField()
    thread_id = models.TextField()
    # The chain covers this digest of the salted detail, so the detail itself can be erased.
    detail_digest = models.BinaryField()
    # A digest of the fields above except the time, which the `AuditLink` covers.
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

    A trigger adds the link as the entry's transaction commits. So transactions wait for each other
    only at that moment, and not for as long as they are open.
    """

    position = models.BigIntegerField(primary_key=True)
    entry = models.OneToOneField(AuditEntry, models.DO_NOTHING, related_name="link")
    # SHA-256 of the previous hash, the entry's digest, and its time in microseconds as 8 bytes.
    hash = models.BinaryField()
