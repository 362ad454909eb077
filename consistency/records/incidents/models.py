from django.db import models


class Incident(models.TextChoices):
    TAKEOVER = "takeover"  # An operator fenced the holder out.
    RECOVERY = "recovery"  # A worker fenced out a holder that was dead or silent.
    STALE_WRITE = "stale_write"  # A former holder tried to write, and the fence refused it.
    LOST_WRITES = "lost_writes"  # After a failover, a holder did not find what it had written.


class IncidentCount(models.Model):
    """How often an incident happened in one minute. The row at the epoch holds the total."""

    pk = models.CompositePrimaryKey("minute", "kind")
    minute = models.DateTimeField()
    kind = models.TextField(choices=Incident)
    count = models.BigIntegerField()
