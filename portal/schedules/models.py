from datetime import datetime

from django.db import models
from django.db.models.functions import Now

from consistency.base.encrypted_fields import SealedTermsField, SealedTextField


class Cron(models.Model):
    client = models.ForeignKey("consistency.Client", models.CASCADE, db_index=False)
    cron_id = models.UUIDField()
    # The key that last wrote the cron. Each firing is checked as a request with that key.
    key = models.ForeignKey("portal.ApiKey", models.CASCADE)
    assistant_id = models.TextField()
    # Deleting the assistant or the thread deletes the cron, by constraints that a migration adds.
    own_assistant = models.ForeignKey(
        "portal.Assistant", models.DO_NOTHING, null=True, db_constraint=False
    )
    thread = models.ForeignKey(
        "consistency.Thread", models.DO_NOTHING, null=True, db_constraint=False
    )

    schedule = models.TextField()
    timezone = models.TextField()
    end_time = models.DateTimeField(null=True)
    enabled = models.BooleanField()
    # The body of each run's request.
    payload = models.BinaryField()
    # The graph's schema when the input was set. Each firing migrates the input from that schema.
    shape = models.ForeignKey(
        "consistency.GraphShape", models.DO_NOTHING, null=True, db_constraint=False, db_index=False
    )
    searchable_metadata = SealedTermsField()
    is_paused = models.BooleanField(
        "paused",
        db_default=False,
        help_text="Its firings are skipped, and its client cannot undo this.",
    )

    # Null while it is disabled, and once it has ended.
    next_run_date = models.DateTimeField(null=True)
    # Set while a worker fires the cron. It only shares out work: `firing.ADVANCE` gives safety.
    claimed_until = models.DateTimeField(null=True)
    last_fired_at = models.DateTimeField(null=True)
    last_run_id = models.UUIDField(null=True)
    # Why the last firing started no run.
    last_error = SealedTextField(db_default="")
    created_at = models.DateTimeField(db_default=Now())
    updated_at = models.DateTimeField(db_default=Now())

    # Not columns: `crons.all_crons` adds the database's time and the thread's public id.
    now: datetime
    thread_name: str | None

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["client", "cron_id"], name="cron_id_per_client")
        ]
        indexes = [models.Index(fields=["next_run_date"], name="crons_by_next_firing")]

    def __str__(self) -> str:
        return str(self.cron_id)
