from django.contrib.postgres.fields import ArrayField
from django.contrib.postgres.indexes import GinIndex
from django.db import models
from django.db.models import F, Q
from django.db.models.functions import Now

from consistency.base.encrypted_fields import SealedTermsField

# After this many crashes, a run is suspected of causing them, and runs only in spare processes.
SUSPECT_AFTER = 2


class RunStatus(models.TextChoices):
    PENDING = "pending"
    RUNNING = "running"
    SUCCESS = "success"  # The graph ended, or paused at a question.
    ERROR = "error"
    TIMEOUT = "timeout"
    INTERRUPTED = "interrupted"  # Cancelled.


class Priority(models.IntegerChoices):
    """A thread's runs go in this order, highest first, and then as they came due."""

    QUEUED = 0  # Waits while a question is open.
    AHEAD = 1  # Answers, edits or retries.
    STARTED = 2


class Stop(models.TextChoices):
    """Why a run has been told to stop."""

    INTERRUPT = "interrupt"
    ROLLBACK = "rollback"
    TIMEOUT = "timeout"


class Graph(models.Model):
    """What is known about a deployed graph beyond its code."""

    graph_id = models.TextField(primary_key=True)
    is_paused = models.BooleanField(db_default=False)
    # The graph has asked a question under a `Policy`.
    has_policy = models.BooleanField(db_default=False)

    def __str__(self) -> str:
        return self.graph_id


class Worker(models.Model):
    id = models.UUIDField(primary_key=True)
    host = models.TextField()
    pid = models.IntegerField()
    graphs = ArrayField(models.TextField())
    # The id of each graph's schema. A factory has none until it has been called.
    shapes = models.JSONField(db_default={})
    # A spare process runs only runs that are suspected of killing their worker.
    is_spare = models.BooleanField()
    is_consuming = models.BooleanField()
    started_at = models.DateTimeField(db_default=Now())
    heartbeat_at = models.DateTimeField(db_default=Now())


class Run(models.Model):
    """Only `transitions.py` changes a run's status."""

    run_id = models.UUIDField(unique=True)
    thread = models.ForeignKey("Thread", models.CASCADE, db_index=False)
    # A copy of the thread's client, so that one index can share the workers among clients.
    client = models.ForeignKey("Client", models.DO_NOTHING, db_constraint=False, db_index=False)
    graph_id = models.TextField()
    # Null for the graph's default assistant.
    assistant_id = models.TextField(null=True)  # noqa: DJ001
    status = models.TextField(choices=RunStatus, db_default=RunStatus.PENDING)
    multitask_strategy = models.TextField()
    metadata = models.BinaryField()
    searchable_metadata = SealedTermsField()
    order = models.BinaryField(db_column="work_order")
    # See `spec.FORMAT`.
    order_format = models.SmallIntegerField(db_default=1)
    # A state edit waits its turn like a run, but clients do not see it as one.
    is_edit = models.BooleanField()
    # The run has new input or forks the thread, and is not a retry.
    begins_turn = models.BooleanField(db_default=False)
    # A later run interrupted this run, and must first store this run's input if that is missing.
    is_input_waiting = models.BooleanField(db_default=False)
    # The client has deleted the run. The row stays for the questions and effects that refer to it.
    is_deleted = models.BooleanField(db_default=False)
    # The run's spec names a webhook. A trigger then adds a notice as the run finishes.
    has_webhook = models.BooleanField(db_default=False)

    priority = models.SmallIntegerField(choices=Priority)
    due_at = models.DateTimeField()
    # Set while the run is pending and first in its thread. From this time a worker may claim it.
    ready_at = models.DateTimeField(null=True)
    # In a rolling deploy, the workers whose code fits the thread. Others wait until those are gone.
    only_for = ArrayField(models.UUIDField(), null=True)

    attempt = models.IntegerField(db_default=0)
    # Attempts that raised an error listed for retry.
    failures = models.IntegerField(db_default=0)
    # How many workers died under the run since its last checkpoint, and how many ran nothing else.
    crashes = models.IntegerField(db_default=0)
    lone_crashes = models.IntegerField(db_default=0)
    worker_id = models.UUIDField(null=True)
    fence = models.BigIntegerField(null=True)
    # Stays the same if the request is sent again. It comes from the `Idempotency-Key`, or from the
    # cron and due time, and gives two turns with equal input different idempotency keys.
    request_id = models.UUIDField(null=True)
    # The id of the API key that started the run. Null if an operator or a command did.
    api_key = models.BigIntegerField(null=True)
    stop = models.TextField(choices=Stop, db_default="")
    # When the run times out or, once it has been told to stop, when it is fenced out.
    deadline = models.DateTimeField(null=True)

    # The run's error or questions. Its state is not copied here, but read as of `fence`.
    outcome = models.BinaryField(null=True)
    error_class = models.TextField(db_default="")

    created_at = models.DateTimeField(db_default=Now())
    updated_at = models.DateTimeField(db_default=Now())
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)

    class Meta:
        indexes = [
            models.Index(fields=["thread", "id"], name="runs_of_thread"),
            models.Index(
                fields=["thread", "fence"], condition=Q(stop="rollback"), name="rolled_back_runs"
            ),
            models.Index(
                fields=["thread", "id"], condition=Q(is_input_waiting=True), name="waiting_inputs"
            ),
            models.Index(
                fields=["finished_at"],
                condition=Q(finished_at__isnull=False),
                name="runs_as_finished",
            ),
            models.Index(
                F("thread"),
                F("priority").desc(),
                F("due_at"),
                F("id"),
                condition=Q(finished_at=None),
                name="open_runs_in_order",
            ),
            models.Index(
                fields=["client", "graph_id", "ready_at"],
                condition=Q(ready_at__isnull=False, crashes__lt=SUSPECT_AFTER),
                name="ready_runs",
            ),
            models.Index(
                fields=["crashes"],
                condition=Q(ready_at__isnull=False, crashes__gte=SUSPECT_AFTER),
                name="suspect_runs",
            ),
            # For the admin. A run enters the first index once, and the second only with metadata.
            models.Index(
                fields=["graph_id", "status", "client"],
                condition=Q(finished_at__isnull=False),
                name="finished_runs_by_kind",
            ),
            GinIndex(
                fields=["searchable_metadata"],
                opclasses=["jsonb_path_ops"],
                condition=~Q(searchable_metadata={}),
                name="runs_by_metadata",
            ),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["thread"], condition=Q(status="running"), name="one_running_run_per_thread"
            ),
            models.CheckConstraint(
                condition=Q(status="pending", finished_at=None)
                | Q(
                    status="running",
                    finished_at=None,
                    ready_at=None,
                    worker_id__isnull=False,
                    fence__isnull=False,
                )
                | Q(
                    status__in=["success", "error", "timeout", "interrupted"],
                    finished_at__isnull=False,
                    ready_at=None,
                ),
                name="run_fits_its_status",
            ),
        ]

    def __str__(self) -> str:
        return str(self.run_id)


class Attempt(models.Model):
    """An attempt that did not end its run."""

    class Cause(models.TextChoices):
        CRASH = "crash"  # Its worker died or fell silent.
        HANDOVER = "handover"  # Its worker was shutting down, or could not start it.
        TAKEOVER = "takeover"  # An operator took the thread from its worker.
        ERROR = "error"  # It raised an error listed for retry.

    run = models.ForeignKey(Run, models.CASCADE, related_name="earlier_attempts")
    number = models.IntegerField()
    worker_id = models.UUIDField()
    cause = models.TextField(choices=Cause)
    outcome = models.BinaryField(null=True)
    ended_at = models.DateTimeField(db_default=Now())
