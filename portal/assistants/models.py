from django.db import models
from django.db.models.functions import Now

from consistency.base.encrypted_fields import SealedTermsField


class Assistant(models.Model):
    """An assistant that a client has made. Each graph's default assistant has no row."""

    client = models.ForeignKey("consistency.Client", models.CASCADE, db_index=False)
    assistant_id = models.TextField()
    # The version in use, which need not be the newest.
    version = models.IntegerField()
    created_at = models.DateTimeField(db_default=Now())
    updated_at = models.DateTimeField(db_default=Now())

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["client", "assistant_id"], name="assistant_id_per_client"
            )
        ]

    def __str__(self) -> str:
        return self.assistant_id


class AssistantVersion(models.Model):
    """Never changed once written."""

    assistant = models.ForeignKey(Assistant, models.CASCADE, db_index=False)
    version = models.IntegerField()
    graph_id = models.TextField()
    name = models.TextField()
    # Its description, config, context and metadata.
    details = models.BinaryField()
    searchable_metadata = SealedTermsField()
    created_at = models.DateTimeField(db_default=Now())

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["assistant", "version"], name="one_of_each_version")
        ]
