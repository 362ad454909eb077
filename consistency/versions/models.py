from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.db.models.functions import Now


class Backfill(models.Model):
    """Migrates all threads of a graph to one shape, on the workers that have it."""

    shape = models.ForeignKey("GraphShape", models.PROTECT)
    created_at = models.DateTimeField(db_default=Now())


class StateMigration(models.Model):
    """One thread's step from one shape to another, with the rows that it replaced."""

    thread = models.ForeignKey("Thread", models.CASCADE)
    from_shape = models.ForeignKey("GraphShape", models.PROTECT, related_name="+", db_index=False)
    to_shape = models.ForeignKey("GraphShape", models.PROTECT, related_name="+", db_index=False)
    # None if a run needed it.
    backfill = models.ForeignKey(Backfill, models.PROTECT, null=True)
    original = models.BinaryField()
    # The blobs that the original needs.
    refs = ArrayField(models.UUIDField())
    # The thread has moved on if it has a checkpoint or a write with a higher fence.
    fence = models.BigIntegerField()
    created_at = models.DateTimeField(db_default=Now())
    undone_at = models.DateTimeField(null=True)


class Quarantine(models.Model):
    """Why a thread did not fit the code when last tried. It goes as soon as the thread does fit."""

    thread = models.OneToOneField("Thread", models.CASCADE, primary_key=True)
    # Of the code that was tried.
    shape = models.ForeignKey("GraphShape", models.PROTECT, db_index=False)
    error = models.TextField()
    message = models.TextField()
    traceback = models.TextField()
    at = models.DateTimeField(db_default=Now())
