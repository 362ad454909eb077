from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.db.models import Q
from django.db.models.functions import Now

from consistency.base.encrypted_fields import SealedTextField


class BackfillStatus(models.TextChoices):
    RUNNING = "running"
    PAUSED = "paused"
    FINISHED = "finished"
    CANCELLED = "cancelled"  # By an undo, or by a backfill to other code.


class Backfill(models.Model):
    """A background job that migrates a graph's threads to one schema, on workers that have it."""

    graph_id = models.TextField(db_default="")
    shape = models.ForeignKey("GraphShape", models.PROTECT)
    status = models.TextField(choices=BackfillStatus, db_default=BackfillStatus.RUNNING)
    started_by = models.TextField(db_default="")
    # The most threads a second.
    rate = models.IntegerField(db_default=1000)

    # The last thread id done. A pass that skipped busy threads is followed by another pass.
    cursor = models.BigIntegerField(db_default=0)
    skipped = models.IntegerField(db_default=0)
    # If two workers do the same batch, only the first finds this count unchanged and commits.
    batches = models.BigIntegerField(db_default=0)
    # When the next batch may start. A worker moves this forward to claim a batch.
    due_at = models.DateTimeField(db_default=Now())

    total = models.IntegerField(db_default=0)
    migrated = models.IntegerField(db_default=0)
    # Threads that fitted the schema without a migration.
    unchanged = models.IntegerField(db_default=0)
    quarantined = models.IntegerField(db_default=0)

    created_at = models.DateTimeField(db_default=Now())
    finished_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["graph_id"], condition=Q(finished_at=None), name="one_backfill_per_graph"
            ),
            models.CheckConstraint(
                condition=Q(status__in=["running", "paused"], finished_at=None)
                | Q(status__in=["finished", "cancelled"], finished_at__isnull=False),
                name="backfill_fits_its_status",
            ),
        ]

    @property
    def done(self) -> int:
        return self.migrated + self.unchanged + self.quarantined

    @property
    def expected(self) -> int:
        """`total` is from the start. Runs also migrate threads, and old workers create more."""
        return self.done if self.status == BackfillStatus.FINISHED else max(self.total, self.done)


class StateMigration(models.Model):
    """One thread's migration from one schema to another, with the replaced rows for an undo."""

    thread = models.ForeignKey("Thread", models.CASCADE)
    from_shape = models.ForeignKey("GraphShape", models.PROTECT, related_name="+", db_index=False)
    to_shape = models.ForeignKey("GraphShape", models.PROTECT, related_name="+", db_index=False)
    # None if no backfill did the migration, as when a run needed it.
    backfill = models.ForeignKey(Backfill, models.PROTECT, null=True)
    original = models.BinaryField()
    # The blobs that the original needs.
    refs = ArrayField(models.UUIDField())
    # The thread has moved on if it has a checkpoint or a write with a higher fence.
    fence = models.BigIntegerField()
    created_at = models.DateTimeField(db_default=Now())
    undone_at = models.DateTimeField(null=True)

    class Meta:
        indexes = [models.Index(fields=["created_at", "id"], name="migrations_to_expire")]


class Quarantine(models.Model):
    """Why a thread did not fit the code when last tried. Deleted as soon as the thread fits."""

    thread = models.OneToOneField("Thread", models.CASCADE, primary_key=True)
    # The schema of the code that was tried.
    shape = models.ForeignKey("GraphShape", models.PROTECT, db_index=False)
    # The last backfill that tried the thread. That backfill will not try it again.
    backfill = models.ForeignKey(Backfill, models.PROTECT, null=True, db_index=False)
    error = models.TextField()
    # Encrypted, since the message and the traceback may quote stored values.
    message = SealedTextField()
    traceback = SealedTextField()
    at = models.DateTimeField(db_default=Now())
