from django.db import migrations, models

# Release 0.1.0 closed these in the transaction that accepted the run, so their times are equal.
LINK_OPEN_RUNS = """
UPDATE consistency_pendingaction AS action SET superseded_by = run.id FROM consistency_run AS run
WHERE run.finished_at IS NULL AND run.thread_id = action.thread_id
    AND action.status = 'superseded' AND action.closed_at = run.created_at
"""


class Migration(migrations.Migration):
    dependencies = [("consistency", "0021_erased_keys")]

    operations = [
        migrations.AddField("run", "api_key", models.BigIntegerField(null=True)),
        migrations.AddField("pendingaction", "superseded_by", models.BigIntegerField(null=True)),
        migrations.RunSQL(LINK_OPEN_RUNS, migrations.RunSQL.noop),
    ]
