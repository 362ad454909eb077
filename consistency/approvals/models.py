from django.db import models
from django.db.models import Q
from django.db.models.functions import Now


class ActionStatus(models.TextChoices):
    PENDING = "pending"
    DECIDED = "decided"
    SUPERSEDED = "superseded"  # The thread moved on without an answer.


class PendingAction(models.Model):
    """One asking of a question. It never reopens: asking again makes a new row."""

    thread = models.ForeignKey("Thread", models.CASCADE)
    asked_by = models.ForeignKey("Run", models.CASCADE, related_name="questions")
    interrupt_id = models.TextField()
    kind = models.TextField()
    name = models.TextField()
    question = models.BinaryField()
    status = models.TextField(choices=ActionStatus, db_default=ActionStatus.PENDING)
    created_at = models.DateTimeField(db_default=Now())
    closed_at = models.DateTimeField(null=True)

    class Meta:
        permissions = [("decide_pendingaction", "Can approve and reject pending actions")]
        indexes = [
            models.Index(fields=["id"], condition=Q(status="pending"), name="inbox_in_order"),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["thread", "interrupt_id"],
                condition=Q(status="pending"),
                name="question_open_once",
            ),
            models.CheckConstraint(
                condition=Q(status="pending", closed_at=None)
                | Q(status__in=["decided", "superseded"], closed_at__isnull=False),
                name="action_fits_its_status",
            ),
        ]

    def __str__(self) -> str:
        return self.name


class Verdict(models.TextChoices):
    APPROVED = "approved"
    REJECTED = "rejected"
    ANSWERED = "answered"  # A client's own answer, which only the graph can interpret.


class Decision(models.Model):
    """Immutable, and committed together with the run that delivers it."""

    action = models.OneToOneField(PendingAction, models.CASCADE, primary_key=True)
    run = models.ForeignKey("Run", models.CASCADE, related_name="decisions")
    verdict = models.TextField(choices=Verdict)
    # A name rather than a foreign key, so that the record outlives the account.
    decided_by = models.TextField()
    # The answer as delivered, and the comment.
    detail = models.BinaryField()
    decided_at = models.DateTimeField(db_default=Now())
