from django.db import models
from django.db.models.functions import Now

from consistency.base.encrypted_fields import SealedDocumentField


class StoreItem(models.Model):
    client = models.ForeignKey("consistency.Client", models.CASCADE, db_index=False)
    # Such as ".users.ann.". In byte order, the items under a prefix are one range of the index.
    namespace = models.TextField(db_collation="C")
    key = models.TextField()
    value = models.BinaryField()
    # The value as JSON, for filters.
    searchable_value = SealedDocumentField()
    ttl = models.DurationField(null=True)
    expires_at = models.DateTimeField(null=True)
    created_at = models.DateTimeField(db_default=Now())
    updated_at = models.DateTimeField(db_default=Now())

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["client", "namespace", "key"], name="item_per_client")
        ]
        indexes = [
            models.Index(
                fields=["expires_at"],
                condition=models.Q(expires_at__isnull=False),
                name="expiring_items",
            )
        ]
