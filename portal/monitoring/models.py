from django.contrib.postgres.fields import ArrayField
from django.db import models

# The upper ends, in seconds, of the ranges in which run times are counted.
BOUNDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class Tally(models.Model):
    """One minute of one graph. The row at the epoch holds the graph's totals."""

    pk = models.CompositePrimaryKey("minute", "graph_id")
    minute = models.DateTimeField()
    graph_id = models.TextField()

    # Runs that finished, and how long they took from when they were due.
    runs = models.BigIntegerField()
    failures = models.BigIntegerField()
    seconds = models.FloatField()
    # For each of `BOUNDS`, the runs that took no longer.
    within = ArrayField(models.BigIntegerField())

    # The most seen: runs waiting for a worker, the oldest one's age, runs waiting for a lock.
    queued = models.IntegerField()
    queue_age = models.FloatField()
    waiters = models.IntegerField()


class TallyMark(models.Model):
    """Its one row says up to when finished runs have been tallied."""

    until = models.DateTimeField()
