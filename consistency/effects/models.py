from django.db import models
from django.db.models import Q
from django.db.models.functions import Coalesce, Now

from consistency.effects.records import EffectEventKind, EffectKind, Status


def choices_of(values: type[Status | EffectEventKind | EffectKind]) -> list[tuple[str, str]]:
    return [(value.value, value.replace("_", " ").capitalize()) for value in values]


class Effect(models.Model):
    """Something done to the outside world. No fork, rollback or retry deletes it."""

    client = models.ForeignKey("Client", models.PROTECT, db_index=False)
    kind = models.TextField(choices=choices_of(EffectKind))
    name = models.TextField()
    provider_key = models.UUIDField(unique=True)
    # The last try under that key got an error reply, which the provider may repeat for the key.
    is_key_spent = models.BooleanField(db_default=False)
    arguments = models.BinaryField()
    # A digest of scope, name and key fields. Cleared when a repeat after its `ttl` takes it.
    business_key = models.TextField(null=True)  # noqa: DJ001
    # The graph schema at the latest try. `migrated_key` is the business key under `key_shape`.
    shape = models.ForeignKey(
        "GraphShape", models.DO_NOTHING, "+", null=True, db_constraint=False, db_index=False
    )
    key_shape = models.ForeignKey(
        "GraphShape", models.DO_NOTHING, "+", null=True, db_constraint=False, db_index=False
    )
    # Replaces `key_shape` when the thread is erased. The key cannot be recomputed after that.
    erased_key_shape = models.ForeignKey(
        "GraphShape", models.DO_NOTHING, "+", null=True, db_constraint=False, db_index=False
    )
    migrated_key = models.TextField(null=True)  # noqa: DJ001
    # Zero with no key fields, and None if they match for as long as the record is kept.
    ttl = models.DurationField(null=True)
    expires_at = models.DateTimeField(null=True)

    status = models.TextField(choices=choices_of(Status))
    result = models.BinaryField(null=True)
    result_schema = models.JSONField(null=True)
    is_result_typed = models.BooleanField(db_default=True)
    settled_by = models.TextField(db_default="")

    # Of the latest try. Erasing the thread clears `thread`, `run`, the arguments and the result.
    thread = models.ForeignKey("Thread", models.PROTECT, null=True)
    run = models.ForeignKey("Run", models.PROTECT, null=True, related_name="effects")
    node = models.TextField()
    fence = models.BigIntegerField()
    sender = models.UUIDField()

    # When the first try with no known outcome was sent. `provider_memory` counts from here.
    sent_at = models.DateTimeField(db_default=Now())
    created_at = models.DateTimeField(db_default=Now())
    finished_at = models.DateTimeField(null=True)

    class Meta:
        permissions = [("settle_effect", "Can settle effects whose outcome is unknown")]
        indexes = [
            models.Index(
                fields=["status", "id"], condition=~Q(status="done"), name="undone_effects"
            ),
            models.Index(fields=["name", "id"], name="effects_by_name"),
            models.Index(fields=["created_at", "id"], name="effects_to_expire"),
            models.Index(
                fields=["key_shape", "client", "node"],
                condition=Q(business_key__isnull=False, kind="node"),
                name="keys_by_shape",
            ),
            models.Index(
                Coalesce("erased_key_shape", "shape"),
                "client",
                "node",
                condition=Q(thread=None, business_key__isnull=False, kind="node", status="done"),
                name="erased_keys",
            ),
            models.Index(
                fields=["client", "migrated_key"],
                condition=Q(migrated_key__isnull=False),
                name="migrated_keys",
            ),
        ]
        constraints = [
            models.UniqueConstraint(fields=["client", "business_key"], name="effect_key_once"),
            models.CheckConstraint(
                condition=Q(status="done", result__isnull=False, finished_at__isnull=False)
                | Q(status__in=["started", "not_performed", "unknown"], expires_at=None),
                name="effect_fits_its_status",
            ),
        ]

    def __str__(self) -> str:
        return self.name


class KeySeries(models.Model):
    """See `provider_keys.py`."""

    id = models.UUIDField(primary_key=True)
    keys_used = models.BigIntegerField()


class EffectUse(models.Model):
    """Links a call in a thread to the effect whose result it gets on every replay."""

    thread = models.ForeignKey("Thread", models.CASCADE, db_index=False)
    position = models.TextField()
    label = models.TextField()
    digest = models.TextField()
    ordinal = models.IntegerField()
    effect = models.ForeignKey(Effect, models.CASCADE, related_name="uses")
    run = models.ForeignKey("Run", models.PROTECT, related_name="effect_uses")
    # The effect has no outcome yet. If the run ends like this, the thread is blocked.
    is_open = models.BooleanField()

    class Meta:
        indexes = [models.Index(fields=["thread"], condition=Q(is_open=True), name="open_uses")]
        constraints = [
            models.UniqueConstraint(
                fields=["thread", "position", "label", "digest", "ordinal"], name="slot_filled_once"
            )
        ]


class EffectEvent(models.Model):
    """An entry in an effect's history."""

    effect = models.ForeignKey(Effect, models.CASCADE, related_name="events")
    sender = models.UUIDField()
    what = models.TextField(choices=choices_of(EffectEventKind))
    # For a try, the key under which it was made.
    provider_key = models.UUIDField(null=True)
    # A result, or a description of an error or of an operator's reason.
    detail = models.BinaryField(null=True)
    # From a worker that had been fenced out. It changed nothing, and is kept as evidence.
    is_late = models.BooleanField(db_default=False)
    by = models.TextField(db_default="")
    at = models.DateTimeField(db_default=Now())

    class Meta:
        constraints = [models.UniqueConstraint(fields=["sender", "what"], name="event_once")]
