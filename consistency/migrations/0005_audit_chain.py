from django.db import migrations

APPEND_ONLY = """
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON consistency_auditentry
FOR EACH STATEMENT EXECUTE FUNCTION consistency_refuse_change();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON consistency_auditlink
FOR EACH STATEMENT EXECUTE FUNCTION consistency_refuse_change();
CREATE TRIGGER immutable BEFORE UPDATE ON consistency_approval
FOR EACH ROW EXECUTE FUNCTION consistency_refuse_change();
"""
UNDO_APPEND_ONLY = """
DROP TRIGGER append_only ON consistency_auditentry;
DROP TRIGGER append_only ON consistency_auditlink;
DROP TRIGGER immutable ON consistency_approval;
"""
# The lock is held from here to the end of the commit, so that links are added one at a time.
CHAIN = """
CREATE FUNCTION consistency_link_entry() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    last consistency_auditlink;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('consistency_auditlink'));
    SELECT * INTO last FROM consistency_auditlink ORDER BY position DESC LIMIT 1;
    INSERT INTO consistency_auditlink (position, entry_id, hash)
    VALUES (coalesce(last.position, 0) + 1, NEW.id, sha256(
        coalesce(last.hash, '') || NEW.digest
            || int8send((extract(epoch FROM NEW.at) * 1000000)::bigint)
    ));
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER link AFTER INSERT ON consistency_auditentry
INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION consistency_link_entry();
"""


class Migration(migrations.Migration):
    dependencies = [("consistency", "0004_policies_and_audit")]

    operations = [
        migrations.RunSQL([APPEND_ONLY], [UNDO_APPEND_ONLY]),
        migrations.RunSQL([CHAIN], "DROP FUNCTION consistency_link_entry CASCADE"),
    ]
