from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.db.models.functions import Now
from django.utils import timezone

from consistency.records.principal import Scope


def default_scopes() -> list[str]:
    return [Scope.READ.value, Scope.RUN.value]


class ApiKey(models.Model):
    """Only a digest is stored. Keys are long and random, so SHA-256 is enough."""

    client = models.ForeignKey("consistency.Client", models.CASCADE, related_name="keys")
    name = models.CharField(max_length=200, blank=True)
    owner = models.ForeignKey(
        "auth.User",
        models.PROTECT,
        null=True,
        blank=True,
        help_text="The operator who uses it, and who therefore may not approve what it asks for.",
    )
    # The key's first characters, by which people can tell keys apart.
    prefix = models.CharField(max_length=12, editable=False)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    scopes = ArrayField(models.CharField(max_length=20, choices=Scope), default=default_scopes)
    # Identifies the admin form that made the key, so that a double submit makes only one key.
    form_token = models.UUIDField(null=True, unique=True, editable=False)
    created_at = models.DateTimeField(db_default=Now(), editable=False)
    expires_at = models.DateTimeField("expires", null=True, blank=True)
    # Updated at most once a minute.
    last_used_at = models.DateTimeField(null=True, editable=False)
    revoked_at = models.DateTimeField(null=True, editable=False)

    class Meta:
        verbose_name = "API key"

    def __str__(self) -> str:
        return f"{self.prefix}…"

    @property
    def status(self) -> str:
        has_expired = self.expires_at and self.expires_at <= timezone.now()
        if self.revoked_at or has_expired:
            return "revoked" if self.revoked_at else "expired"
        return "owner deactivated" if self.owner and not self.owner.is_active else "active"


class SessionEpoch(models.Model):
    """How often a user has been deactivated or reactivated. A trigger does the counting.

    A session stores the number at login, and ends when the number changes.
    """

    # No foreign key, which would keep a process of release 0.1.0 from deleting the user.
    user_id = models.IntegerField(primary_key=True)
    number = models.IntegerField()

    class Meta:
        default_permissions = ()
