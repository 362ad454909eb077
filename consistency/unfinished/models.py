from django.db import models
from django.db.models import Q


class DueEffect(models.Model):
    """An effect that is expected because an operator has approved a proposal."""

    thread = models.ForeignKey("Thread", models.CASCADE)
    action = models.ForeignKey("PendingAction", models.CASCADE, related_name="due_effects")
    # The proposal's index in the action. A batch of tool calls has several proposals.
    proposal = models.IntegerField()
    # The effect's name. Empty if the approval names none, and then any later effect counts.
    name = models.TextField()
    # False if no such effect was found in the graph's code. It is then due only once called.
    is_declared = models.BooleanField()
    # The thread's `turn_fence` at the time of the approval.
    turn = models.BigIntegerField()
    # The ledger's record of the matching call, if there was one.
    effect = models.ForeignKey(
        "Effect", models.DO_NOTHING, "+", null=True, db_constraint=False, db_index=False
    )
    # Set when the turn fails, is cancelled or ends without the effect being done.
    listed_at = models.DateTimeField(null=True)
    # Set when the effect is done, dismissed, asked about again, or found not to be due.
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
