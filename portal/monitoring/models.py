from django.contrib.postgres.fields import ArrayField
from django.db import models

# The upper bounds, in seconds, of the buckets in the histogram of run times.
BOUNDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class Tally(models.Model):
    """One graph's statistics for one minute. The row dated 1970 holds the graph's totals."""

    pk = models.CompositePrimaryKey("minute", "graph_id")
    minute = models.DateTimeField()
    graph_id = models.TextField()

    # Runs that finished, and how long they took from when they were due.
    runs = models.BigIntegerField()
    failures = models.BigIntegerField()
    seconds = models.FloatField()
    # For each of `BOUNDS`, the runs that took no longer.
    within = ArrayField(models.BigIntegerField())

    # The minute's peaks: runs waiting for a worker, the oldest one's age, runs waiting for a lock.
    queued = models.IntegerField()
    queue_age = models.FloatField()
    waiters = models.IntegerField()


class TallyMark(models.Model):
    """A single row: runs that finished up to this time have been counted in `Tally`."""

    until = models.DateTimeField()
