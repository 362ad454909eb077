from django.db import migrations, models

# A trigger, so that every way of deactivating a user is covered. Reactivation counts too: that
# ends a login that raced the deactivation, and sessions of users deactivated before this migration.
END_SESSIONS = """
CREATE FUNCTION portal_end_sessions() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO portal_sessionepoch AS epoch (user_id, number) VALUES (NEW.id, 1)
    ON CONFLICT (user_id) DO UPDATE SET number = epoch.number + 1;
    RETURN NULL;
END $$;
CREATE TRIGGER end_sessions AFTER UPDATE OF is_active, is_staff ON auth_user FOR EACH ROW
WHEN (OLD.is_active <> NEW.is_active OR OLD.is_staff <> NEW.is_staff)
EXECUTE FUNCTION portal_end_sessions();
"""


class Migration(migrations.Migration):
    dependencies = [("portal", "0009_monitoring"), ("auth", "0012_alter_user_first_name_max_length")]

    operations = [
        migrations.CreateModel(
            name="SessionEpoch",
            fields=[
                ("user_id", models.IntegerField(primary_key=True, serialize=False)),
                ("number", models.IntegerField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.RunSQL([END_SESSIONS], "DROP FUNCTION portal_end_sessions CASCADE"),
    ]
