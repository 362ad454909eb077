import base64
import secrets

from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.db.models import Func, Q
from django.db.models.functions import Now

from consistency.base.encrypted_fields import SealedTextField

RUN_FINISHED = "run.finished"
TEST = "test"


class Channel(models.TextChoices):
    EMAIL = "email", "Email"
    SLACK = "slack", "Slack"
    WEBHOOK = "webhook", "Webhook"
    # Each run names its own URL. The destination holds the admin's settings for the client.
    RUNS = "runs", "A client's run webhooks"


class Event(models.TextChoices):
    OPENED = "action.opened", "An action waits for a decision"
    ESCALATED = "action.escalated", "An action is escalated"
    DECIDED = "action.decided", "An action is decided"
    EXPIRED = "action.expired", "An action expires"
    SUPERSEDED = "action.superseded", "An action is superseded"


def new_secret() -> str:
    return f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"


class Destination(models.Model):
    """Where notices go. It is never deleted, since an event may be adding a notice for it."""

    name = models.CharField(max_length=200)
    channel = models.CharField(max_length=10, choices=Channel)
    is_active = models.BooleanField(
        "active",
        default=True,
        help_text="While it is off, it gets no new notices, and those that wait are held.",
    )
    recipients = ArrayField(models.TextField(), blank=True, default=list, db_default=[])
    # Encrypted, because anyone who has a Slack URL can post to it.
    url = SealedTextField(blank=True, db_default="")
    secret = SealedTextField(default=new_secret, editable=False)

    events = ArrayField(models.TextField(), blank=True, default=list, db_default=[])
    graph_id = models.CharField("graph", max_length=200, blank=True, default="", db_default="")
    group = models.CharField(max_length=150, blank=True, default="", db_default="")
    has_arguments = models.BooleanField(
        "include descriptions and arguments",
        default=False,
        db_default=False,
        help_text="They may hold personal data.",
    )

    client = models.OneToOneField("consistency.Client", models.CASCADE, null=True, blank=True)
    allowed_networks = ArrayField(models.TextField(), blank=True, default=list, db_default=[])

    class Meta:
        constraints = [
            models.CheckConstraint(
                condition=Q(channel="runs", client__isnull=False, events=[])
                | Q(channel__in=["email", "slack", "webhook"], client=None),
                name="destination_fits_its_channel",
            )
        ]

    def __str__(self) -> str:
        return self.name


class NoticeStatus(models.TextChoices):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"  # Given up on, until someone resends it.


class Notice(models.Model):
    """One message to one receiver."""

    # The same in every try, so that a receiver can drop repeats.
    message_id = models.UUIDField(db_default=Func(function="gen_random_uuid"))
    destination = models.ForeignKey(Destination, models.CASCADE)
    recipient = models.TextField(db_default="")
    event = models.TextField()
    # Such as "action 12".
    subject = models.TextField(db_index=True)
    # Set for a run's webhook, whose body is made at the first try.
    run_key = models.BigIntegerField(null=True)
    body = models.BinaryField(null=True)

    status = models.TextField(choices=NoticeStatus, db_default=NoticeStatus.PENDING)
    # The time of the next try. A worker claims the notice by moving this forward.
    due_at = models.DateTimeField(null=True, db_default=Now())
    tries = models.IntegerField(db_default=0)
    # Tries since the last resend, which give the notice's place in the retry schedule.
    round_tries = models.IntegerField(db_default=0)
    created_at = models.DateTimeField(db_default=Now())
    finished_at = models.DateTimeField(null=True, db_index=True)

    class Meta:
        indexes = [
            models.Index(
                fields=["destination", "due_at"], condition=Q(status="pending"), name="due_notices"
            )
        ]
        constraints = [
            models.CheckConstraint(
                condition=Q(status="pending", due_at__isnull=False, finished_at=None)
                | Q(status__in=["delivered", "failed"], due_at=None, finished_at__isnull=False),
                name="notice_fits_its_status",
            )
        ]


class Delivery(models.Model):
    """One try to deliver a notice. The row is written before the try is made."""

    notice = models.ForeignKey(Notice, models.CASCADE, related_name="deliveries")
    number = models.IntegerField()
    at = models.DateTimeField(db_default=Now())
    # Empty while the try is under way, and for good if its worker died.
    result = SealedTextField(db_default="")
