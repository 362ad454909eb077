from django.db import models
from django.db.models import Q


class DueEffect(models.Model):
    """An effect that is to carry out one thing which an operator has approved."""

    thread = models.ForeignKey("Thread", models.CASCADE)
    action = models.ForeignKey("PendingAction", models.CASCADE, related_name="due_effects")
    # Which of the action's proposals, as a batch of tool calls has several.
    proposal = models.IntegerField()
    # The effect's name. Empty if nothing ties the approval to one: any that follows it counts.
    name = models.TextField()
    # False if the graph's code shows no such effect. It is then due only once it has been called.
    is_declared = models.BooleanField()
    # The thread's `turn_fence` when it was approved.
    turn = models.BigIntegerField()
    # The call that was made for it, if any.
    effect = models.ForeignKey(
        "Effect", models.DO_NOTHING, "+", null=True, db_constraint=False, db_index=False
    )
    # Set once its turn has failed, been cancelled or moved on without it.
    listed_at = models.DateTimeField(null=True)
    # It was done, dismissed or asked about again, or turned out not to be due.
    closed_at = models.DateTimeField(null=True)

    class Meta:
        indexes = [
            models.Index(fields=["thread"], condition=Q(closed_at=None), name="open_due_effects"),
            models.Index(
                fields=["id"],
                condition=Q(closed_at=None, listed_at__isnull=False),
                name="unfinished_in_order",
            ),
        ]
