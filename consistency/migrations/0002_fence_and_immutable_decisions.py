from django.db import migrations

IMMUTABLE_DECISIONS = """
CREATE FUNCTION consistency_refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'Rows of % are immutable.', TG_TABLE_NAME USING ERRCODE = 'restrict_violation';
END $$;
CREATE TRIGGER immutable BEFORE UPDATE ON consistency_decision
FOR EACH ROW EXECUTE FUNCTION consistency_refuse_change();
"""


class Migration(migrations.Migration):
    dependencies = [("consistency", "0001_initial")]

    operations = [
        migrations.RunSQL("CREATE SEQUENCE consistency_fence", "DROP SEQUENCE consistency_fence"),
        migrations.RunSQL([IMMUTABLE_DECISIONS], "DROP FUNCTION consistency_refuse_change CASCADE"),
    ]
