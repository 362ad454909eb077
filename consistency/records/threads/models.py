from django.contrib.postgres.indexes import GinIndex
from django.db import models
from django.db.models.functions import Now

from consistency.base.encrypted_fields import SealedTermsField

SEARCHED = models.Q(is_temporary=False)


class Client(models.Model):
    """An application that calls the API. It sees only its own threads."""

    name = models.CharField(max_length=200, unique=True)
    created_at = models.DateTimeField(db_default=Now(), editable=False)

    def __str__(self) -> str:
        return self.name


class ThreadStatus(models.TextChoices):
    IDLE = "idle"
    BUSY = "busy"  # A run is running or may start.
    INTERRUPTED = "interrupted"  # A question is open, and queued runs wait for its answer.
    ERROR = "error"  # The last run failed or timed out.


class TtlStrategy(models.TextChoices):
    DELETE = "delete"
    KEEP_LATEST = "keep_latest"


class Thread(models.Model):
    """A thread's row is locked before any of its runs or questions change."""

    client = models.ForeignKey(Client, models.PROTECT, db_index=False)
    thread_id = models.TextField()
    status = models.TextField(choices=ThreadStatus, db_default=ThreadStatus.IDLE)
    metadata = models.BinaryField()
    # Small, lossy copies for searching; see `searchable.py`.
    searchable_metadata = SealedTermsField(db_default={})
    searchable_values = models.JSONField(db_default={})
    graph_id = models.TextField(db_default="")
    # The assistant of the last run to start.
    assistant_id = models.TextField(null=True)  # noqa: DJ001
    # The graph schema that the state last fitted. A worker with another schema must check it first.
    shape = models.ForeignKey(
        "GraphShape", models.DO_NOTHING, null=True, db_constraint=False, db_index=False
    )
    # Set while a worker may write, from the sequence `consistency_fence`.
    fence = models.BigIntegerField(null=True)
    # The run that is running or goes next, and the one that started last.
    head_run = models.BigIntegerField(null=True)
    last_run = models.BigIntegerField(null=True)
    # The fence of the run that began the present turn. The turn's other runs have higher ones.
    turn_fence = models.BigIntegerField(db_default=0)
    # `last_run` and `turn_fence` before the last run started. They are put back if it is refused.
    previous_run = models.BigIntegerField(null=True)
    previous_turn_fence = models.BigIntegerField(db_default=0)
    # The thread has other runs, questions or open effects, so finishing a run takes a transaction.
    is_crowded = models.BooleanField(db_default=False)
    # The graph ran to its end, so new input finds no half-done turn.
    is_at_rest = models.BooleanField(db_default=True)
    has_failed = models.BooleanField(db_default=False)
    # How long after `updated_at` the thread is due to be erased or pruned.
    ttl = models.DurationField(null=True)
    ttl_strategy = models.TextField(choices=TtlStrategy, db_default=TtlStrategy.DELETE)
    # When retention last pruned it.
    pruned_at = models.DateTimeField(null=True)
    # Made for a stateless run, and erased soon after it.
    is_temporary = models.BooleanField(db_default=False)
    # The `Archive` that holds the thread's checkpoints, while the tables hold none.
    archive = models.UUIDField(null=True)
    restored_at = models.DateTimeField(null=True)
    # When its last run or edit ended.
    state_updated_at = models.DateTimeField(db_default=Now())
    created_at = models.DateTimeField(db_default=Now())
    updated_at = models.DateTimeField(db_default=Now())

    class Meta:
        # No index has `status` or `updated_at`, or each update by a run would write every index.
        indexes = [
            models.Index(fields=["shape", "id"], name="threads_by_shape"),
            # Partial, or a plan made for an empty table would use these to look up a thread's id.
            models.Index(
                fields=["client", "created_at", "id"], condition=SEARCHED, name="threads_by_age"
            ),
            models.Index(
                fields=["client", "graph_id", "created_at"],
                condition=SEARCHED,
                name="threads_by_graph",
            ),
            models.Index(
                fields=["assistant_id", "client"],
                condition=models.Q(assistant_id__isnull=False),
                name="threads_by_assistant",
            ),
            models.Index(
                fields=["id"], condition=models.Q(is_temporary=True), name="temporary_threads"
            ),
            models.Index(fields=["created_at", "id"], name="threads_to_expire"),
            models.Index(
                fields=["created_at", "id"],
                condition=models.Q(ttl__isnull=False),
                name="threads_with_ttl",
            ),
            GinIndex(
                fields=["searchable_metadata"],
                opclasses=["jsonb_path_ops"],
                name="threads_by_metadata",
            ),
            GinIndex(
                fields=["searchable_values"], opclasses=["jsonb_path_ops"], name="threads_by_values"
            ),
        ]
        constraints = [
            models.UniqueConstraint(fields=["client", "thread_id"], name="thread_id_per_client"),
            models.CheckConstraint(
                condition=models.Q(status__in=ThreadStatus.values), name="thread_status_known"
            ),
        ]

    def __str__(self) -> str:
        return self.thread_id


class RequestKey(models.Model):
    """An `Idempotency-Key`, committed together with the thing that its request created."""

    client = models.ForeignKey(Client, models.CASCADE, db_index=False)
    key = models.TextField()
    fingerprint = models.BinaryField()
    thread = models.ForeignKey(Thread, models.CASCADE, null=True)
    run = models.ForeignKey("Run", models.CASCADE, null=True)
    created_at = models.DateTimeField(db_default=Now())

    class Meta:
        indexes = [models.Index(fields=["created_at", "id"], name="request_keys_to_expire")]
        constraints = [
            models.UniqueConstraint(fields=["client", "key"], name="request_key_per_client")
        ]
