from typing import Any

from django.contrib.postgres.fields import ArrayField
from django.core.exceptions import ValidationError
from django.db import connection, models, transaction
from django.db.models import Q
from django.db.models.functions import Now

from consistency.approvals.conditions import COMPARISONS, as_number
from consistency.approvals.policy import policy_of


class ActionStatus(models.TextChoices):
    PENDING = "pending"
    DECIDED = "decided"
    SUPERSEDED = "superseded"  # The thread moved on without an answer.


class PendingAction(models.Model):
    """One asking of a question. It never reopens: asking again makes a new row."""

    thread = models.ForeignKey("Thread", models.CASCADE)
    asked_by = models.ForeignKey("Run", models.CASCADE, related_name="questions")
    # The earlier asking of this question, whose decision was never used.
    replaces = models.ForeignKey(
        "self", models.DO_NOTHING, "+", null=True, db_constraint=False, db_index=False
    )
    interrupt_id = models.TextField()
    kind = models.TextField()
    name = models.TextField()
    question = models.BinaryField()
    status = models.TextField(choices=ActionStatus, db_default=ActionStatus.PENDING)
    created_at = models.DateTimeField(db_default=Now())
    closed_at = models.DateTimeField(null=True)
    # When its client was first sent it. Noted only where a bare answer would depend on that.
    sent_at = models.DateTimeField(null=True)

    # An operator's edit, while it waits for further approvals. Each edit is a new revision.
    edited_answer = models.BinaryField(null=True)
    revision = models.IntegerField(db_default=0)
    claimed_by = models.TextField(db_default="")

    # For listing and finding. What may be decided is worked out afresh at each decision.
    graph_id = models.TextField(db_default="")
    search_text = models.TextField(db_default="")
    # 0 if no policy governs it.
    approvals_needed = models.IntegerField(db_default=0)
    # Empty if any operator may decide.
    groups = ArrayField(models.TextField(), db_default=[])
    expires_at = models.DateTimeField(null=True)
    is_escalated = models.BooleanField(db_default=False)
    # When a worker should next look at it: a deadline, or a change of rules.
    review_at = models.DateTimeField(null=True)

    class Meta:
        permissions = [("decide_pendingaction", "Can approve and reject pending actions")]
        indexes = [
            # Not by status, or a plan made for an empty inbox would look for one thread in them.
            models.Index(fields=["id"], condition=Q(closed_at=None), name="inbox_in_order"),
            models.Index(
                fields=["expires_at", "id"], condition=Q(closed_at=None), name="inbox_by_deadline"
            ),
            models.Index(
                fields=["review_at"],
                condition=Q(status="pending", review_at__isnull=False),
                name="actions_to_review",
            ),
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
    EXPIRED = "expired"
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


class Approval(models.Model):
    """One operator's yes to one revision of an action."""

    action = models.ForeignKey(
        PendingAction, models.CASCADE, related_name="approvals", db_index=False
    )
    revision = models.IntegerField()
    operator_id = models.BigIntegerField()
    operator = models.TextField()
    # The operator's groups, and the action's age in seconds, at the time.
    groups = ArrayField(models.TextField())
    age = models.FloatField()
    at = models.DateTimeField(db_default=Now())

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["action", "revision", "operator_id"], name="one_approval_each"
            )
        ]


class ApprovalUse(models.Model):
    """An effect declared with `approval=` has used this approval, for the call in `slot`."""

    action = models.ForeignKey(PendingAction, models.CASCADE, db_index=False)
    proposal = models.IntegerField()
    effect = models.TextField()
    slot = models.TextField()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["action", "proposal", "effect"], name="approval_used_once"
            )
        ]


class Rule(models.Model):
    """A policy that an admin sets, for actions that match it."""

    name = models.CharField(max_length=200)
    is_active = models.BooleanField("active", default=True)
    graph_id = models.CharField(
        "graph", max_length=200, blank=True, help_text="Blank for every graph."
    )
    action = models.CharField(
        max_length=200, blank=True, help_text="An action, tool or node. Blank for all."
    )
    field = models.CharField(
        "argument",
        max_length=200,
        blank=True,
        help_text="Such as amount, or order.total. Blank for no condition. "
        "If the condition cannot be evaluated, the rule applies.",
    )
    comparison = models.CharField(max_length=2, choices=[(c, c) for c in COMPARISONS], default=">")
    value = models.CharField(max_length=200, blank=True)

    group = models.CharField(max_length=150, blank=True, help_text="Blank for any operator.")
    approvals = models.PositiveSmallIntegerField(default=1)
    expires_in = models.DurationField(null=True, blank=True)
    escalate_after = models.DurationField(null=True, blank=True)
    escalate_to = models.CharField(max_length=150, blank=True)

    def __str__(self) -> str:
        return self.name

    def save(self, *args: Any, **kwargs: Any) -> None:
        with transaction.atomic():
            super().save(*args, **kwargs)
            review_all_pending()

    def delete(self, *args: Any, **kwargs: Any) -> Any:
        with transaction.atomic():
            review_all_pending()
            return super().delete(*args, **kwargs)

    def clean(self) -> None:
        if bool(self.field) != bool(self.value):
            raise ValidationError("A condition needs both an argument and a value.")
        if self.field and self.comparison not in ("=", "!=") and as_number(self.value) is None:
            raise ValidationError({"value": "Enter a number such as 500 or 499.50."})
        try:
            policy_of(self)
        except ValueError as error:
            raise ValidationError(str(error)) from error


def review_all_pending() -> None:
    # Actions that are being opened under the old rules commit first. See `ARE_STEADY`.
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_xact_lock(hashtext('consistency_rule'))")
    PendingAction.objects.filter(status=ActionStatus.PENDING).update(review_at=Now())
