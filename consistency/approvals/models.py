from typing import Any

from django.contrib.postgres.fields import ArrayField
from django.core.exceptions import ValidationError
from django.db import connection, models, transaction
from django.db.models import F, Func, Q, Value
from django.db.models.functions import Now
from django.db.models.signals import pre_save
from django.dispatch import Signal, receiver

from consistency.approvals.conditions import COMPARISONS, as_number
from consistency.approvals.policy import policy_of


class ActionStatus(models.TextChoices):
    PENDING = "pending"
    DECIDED = "decided"
    SUPERSEDED = "superseded"  # The thread moved on without an answer.


class Cause(models.TextChoices):
    """Why a question is asked again."""

    MIGRATED = "migrated"
    CHANGED = "changed"  # The node asked with other arguments.
    CORRECTED = "corrected"  # An admin corrected the thread's stored values.
    UNDELIVERED = "undelivered"  # The run with the decision ended without using it.
    REFUSED = "refused"  # That run was refused, since the thread did not fit the code.


class PendingAction(models.Model):
    """A question that waits, or waited, for a decision. Asking it again makes a new row."""

    thread = models.ForeignKey("Thread", models.CASCADE)
    asked_by = models.ForeignKey("Run", models.CASCADE, related_name="questions")
    # The earlier action for this question. Its decision, if it had one, was never used.
    replaces = models.ForeignKey(
        "self", models.DO_NOTHING, "+", null=True, db_constraint=False, db_index=False
    )
    asked_again_because = models.TextField(choices=Cause, db_default="")
    interrupt_id = models.TextField()
    kind = models.TextField()
    name = models.TextField()
    question = models.BinaryField()
    status = models.TextField(choices=ActionStatus, db_default=ActionStatus.PENDING)
    created_at = models.DateTimeField(db_default=Now())
    closed_at = models.DateTimeField(null=True)
    # The id of the run whose acceptance closed the action.
    superseded_by = models.BigIntegerField(null=True)
    # When the question was first sent to the client. Set only if a bare answer depends on it.
    sent_at = models.DateTimeField(null=True)

    # An operator's edit, while it waits for further approvals. Each edit is a new revision.
    edited_answer = models.BinaryField(null=True)
    # The names and arguments of all its edits so far. A rule that matches any of them applies.
    edited_proposals = models.BinaryField(null=True)
    revision = models.IntegerField(db_default=0)
    claimed_by = models.TextField(db_default="")

    # For lists and searches. The fields after the first two are copied from `Needs`.
    graph_id = models.TextField(db_default="")
    search_text = models.TextField(db_default="")
    # 0 if no policy governs it.
    approvals_needed = models.IntegerField(db_default=0)
    # The groups whose approval is still needed. Empty if any operator may approve.
    groups = ArrayField(models.TextField(), db_default=[])
    named_groups = ArrayField(models.TextField(), db_default=[])
    expires_at = models.DateTimeField(null=True)
    is_escalated = models.BooleanField(db_default=False)
    # When a worker should next review the action: at a deadline, or after a rule changed.
    review_at = models.DateTimeField(null=True)

    class Meta:
        permissions = [("decide_pendingaction", "Can approve and reject pending actions")]
        indexes = [
            # On `closed_at`, not `status`. Otherwise a query plan made for an empty inbox would
            # scan these indexes to find one thread's actions.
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
    """One operator's approval of one revision of an action."""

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
    # Wait for actions that are being opened under the old rules to commit. See `ARE_STEADY`.
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_xact_lock(hashtext('consistency_rule'))")
    PendingAction.objects.filter(status=ActionStatus.PENDING).update(review_at=Now())


def protect_if_named(collector: Any, field: Any, former_names: Any, using: str) -> None:
    """Refuse to delete a group that a rule or a waiting action names: no one could decide."""
    names = [group.name for group in collector.data[field.related_model]]
    rules = Rule.objects.filter(Q(group__in=names) | Q(escalate_to__in=names))
    is_named = Q(named_groups__overlap=names) | Q(groups__overlap=names)
    waiting = PendingAction.objects.filter(is_named, closed_at=None).values_list("id", flat=True)
    # The admin lists these objects, so leave out the action's name, which may hold a secret.
    actions = [PendingAction(id=key, name=f"number {key}") for key in waiting.order_by("id")[:20]]
    if in_the_way := {*rules, *actions}:
        message = "A rule or a waiting action names this group. Change or decide that first."
        raise models.ProtectedError(message, in_the_way)
    models.CASCADE(collector, field, former_names, using)


# Makes Django call the function even for a group that has no former name.
protect_if_named.lazy_sub_objs = True  # type: ignore[attr-defined]


class FormerGroupName(models.Model):
    """A group's earlier name. Approvals, and a `Policy` in a graph's code, may still use it."""

    name = models.TextField()
    group = models.ForeignKey("auth.Group", protect_if_named, "+", db_constraint=False)
    until = models.DateTimeField(db_default=Now())


# Sent with `old` and `new`, for whatever else names groups.
group_renamed = Signal()


@receiver(pre_save, sender="auth.Group")
@transaction.atomic
def follow_group(sender: Any, instance: Any, **signal: Any) -> None:
    """Rules and actions refer to groups by name, so update them when a group is renamed."""
    new = instance.name
    old = sender.objects.filter(pk=instance.pk).values_list("name", flat=True).first() or new
    # A policy in a graph's code goes to whichever group takes the name that it uses.
    if old != new or FormerGroupName.objects.filter(name=new).exists():
        review_all_pending()
    if old == new:
        return
    FormerGroupName.objects.create(name=old, group_id=instance.pk)
    for column in ("group", "escalate_to"):
        Rule.objects.filter(**{column: old}).update(**{column: new})

    def renamed(column: str) -> Func:
        names: Any = ArrayField(models.TextField())
        return Func(F(column), Value(old), Value(new), function="array_replace", output_field=names)

    waiting = PendingAction.objects.filter(closed_at=None)
    waiting.update(groups=renamed("groups"), named_groups=renamed("named_groups"))
    group_renamed.send(sender, old=old, new=new)
