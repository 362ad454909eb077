from django.db import migrations

# A trigger, so that every way of finishing a run is covered and a plain run pays no statement.
ADD_NOTICE = """
CREATE FUNCTION portal_add_run_notice() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO portal_notice (destination_id, event, subject, run_key)
    SELECT id, 'run.finished', 'run ' || NEW.run_id, NEW.id
    FROM portal_destination WHERE client_id = NEW.client_id AND is_active;
    RETURN NULL;
END $$;
CREATE TRIGGER webhook AFTER UPDATE OF finished_at ON consistency_run FOR EACH ROW
WHEN (NEW.has_webhook AND OLD.finished_at IS NULL AND NEW.finished_at IS NOT NULL)
EXECUTE FUNCTION portal_add_run_notice();
"""


class Migration(migrations.Migration):
    dependencies = [("portal", "0004_notices"), ("consistency", "0006_run_has_webhook")]

    operations = [migrations.RunSQL([ADD_NOTICE], "DROP FUNCTION portal_add_run_notice CASCADE")]
