from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.db.models.functions import Now

from consistency.records.threads.models import Thread


class GraphShape(models.Model):
    """A graph's fields and nodes as once deployed. Its id is a digest of name and description."""

    id = models.BigIntegerField(primary_key=True)
    graph_id = models.TextField()
    description = models.JSONField()
    # See `GraphSchema`.
    version = models.IntegerField(db_default=1)
    generation = models.IntegerField(db_default=1)
    created_at = models.DateTimeField(db_default=Now())


class SharedValue(models.Model):
    """A row whose `data` leaves out the parts that are stored as the blobs in `refs`."""

    # The fence check proves that the thread exists, at less cost than a foreign key.
    thread = models.ForeignKey(Thread, models.CASCADE, db_constraint=False, db_index=False)
    data = models.BinaryField()
    refs = ArrayField(models.UUIDField())

    class Meta:
        abstract = True


class Blob(SharedValue):
    """Part of a value, named by its content and stored once per thread."""

    pk = models.CompositePrimaryKey("thread", "digest")
    digest = models.UUIDField()


class StepRecord(SharedValue):
    ns = models.TextField(db_collation="C")
    checkpoint_id = models.TextField(db_collation="C")
    fence = models.BigIntegerField()
    run_id = models.TextField()
    shape = models.ForeignKey(
        GraphShape, models.DO_NOTHING, null=True, db_constraint=False, db_index=False
    )

    class Meta:
        abstract = True


class Checkpoint(StepRecord):
    """Ordered by fence first: checkpoint ids come from workers' clocks, which can disagree."""

    pk = models.CompositePrimaryKey("thread", "ns", "checkpoint_id")
    parent_id = models.TextField(db_collation="C")
    source = models.TextField()
    # Deleted, except that a later checkpoint's delta channel is still replayed from it.
    is_hidden = models.BooleanField(db_default=False)
    created_at = models.DateTimeField(db_default=Now())

    class Meta:
        indexes = [
            models.Index(fields=["thread", "ns", "fence", "checkpoint_id"], name="checkpoint_order")
        ]


class PendingWrite(StepRecord):
    """What a task wrote after a checkpoint.

    No attempt overwrites another's rows, so deleting a run's rows restores what was there before.
    """

    pk = models.CompositePrimaryKey("thread", "ns", "checkpoint_id", "task_id", "idx", "fence")
    task_id = models.TextField(db_collation="C")
    task_path = models.TextField(db_collation="C")
    idx = models.IntegerField()
    node = models.TextField()
    channel = models.TextField()
