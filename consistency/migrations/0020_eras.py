from django.db import migrations, models

# See `consistency/base/eras.py`. A dump has this table's row too, so the row also says
# where it was written. It is checked again after each start of the server.
ERA = """
CREATE UNLOGGED TABLE consistency_era (
    id smallint PRIMARY KEY, era uuid NOT NULL, file text NOT NULL, started_at timestamptz NOT NULL
);

CREATE FUNCTION consistency_era(OUT era uuid, OUT name uuid, OUT held_since timestamptz)
LANGUAGE plpgsql AS $$
BEGIN
    IF pg_is_in_recovery() THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'this server is a standby';
    END IF;
    FOR try IN 1..2 LOOP
        SELECT now.era, own.name, own.held_since INTO era, name, held_since
        FROM consistency_era AS now, consistency_installation AS own
        WHERE now.id = 1 AND own.id = 1 AND started_at = pg_postmaster_start_time()
            AND file = pg_relation_filepath(now.tableoid);
        EXIT WHEN FOUND;
        PERFORM consistency_check_in();
    END LOOP;
END $$;

CREATE FUNCTION consistency_check_in() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    here consistency_installation;
    own_file text := pg_relation_filepath('consistency_era');
    is_same boolean;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended('interlock: check in', 0));
    here.system_id := (pg_control_system()).system_identifier;
    here.database_oid := (SELECT oid FROM pg_database WHERE datname = current_database());
    here.table_oid := 'consistency_installation'::regclass::oid;
    here.written_by := pg_current_xact_id()::xid::text;
    is_same := (
        SELECT table_oid = here.table_oid AND CASE system_id
            WHEN here.system_id THEN database_oid = here.database_oid
            ELSE xmin::text = written_by END
        FROM consistency_installation WHERE id = 1
    );
    INSERT INTO consistency_installation AS old
        (id, name, system_id, database_oid, table_oid, written_by)
    VALUES (
        1, gen_random_uuid(), here.system_id, here.database_oid, here.table_oid, here.written_by
    ) ON CONFLICT (id) DO UPDATE
    SET (system_id, database_oid, table_oid, written_by)
            = (here.system_id, here.database_oid, here.table_oid, here.written_by),
        held_since = CASE WHEN is_same THEN old.held_since ELSE now() END;

    UPDATE consistency_era SET started_at = pg_postmaster_start_time()
    WHERE id = 1 AND file = own_file AND is_same;
    IF FOUND THEN
        RETURN;
    END IF;
    -- At random, since the next failover may lose this very leap.
    PERFORM setval(oid, nextval(oid) + (1e7 * (1 + random()))::bigint) FROM pg_class
    WHERE is_same IS NOT NULL AND relkind = 'S' AND relname ~ '^(consistency|portal)_'
        AND relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = here.table_oid);
    DELETE FROM consistency_era;
    INSERT INTO consistency_era VALUES (1, gen_random_uuid(), own_file, pg_postmaster_start_time());
END $$;
"""
NO_ERA = "DROP FUNCTION consistency_era, consistency_check_in; DROP TABLE consistency_era"


class Migration(migrations.Migration):

    dependencies = [
        ('consistency', '0019_due_effects'),
    ]

    operations = [
        migrations.CreateModel(
            name='Installation',
            fields=[
                ('id', models.SmallIntegerField(primary_key=True, serialize=False)),
                ('name', models.UUIDField()),
                ('system_id', models.BigIntegerField()),
                ('database_oid', models.BigIntegerField()),
                ('table_oid', models.BigIntegerField()),
                ('written_by', models.TextField()),
                ('held_since', models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name='KeySeries',
            fields=[
                ('id', models.UUIDField(primary_key=True, serialize=False)),
                ('keys_used', models.BigIntegerField()),
            ],
        ),
        migrations.AddField(
            model_name='archive',
            name='former_thread',
            field=models.BigIntegerField(db_index=True, null=True),
        ),
        migrations.AddField(
            model_name='effect',
            name='is_key_spent',
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddField(
            model_name='effectevent',
            name='provider_key',
            field=models.UUIDField(null=True),
        ),
        migrations.AlterField(
            model_name='incidentcount',
            name='kind',
            field=models.TextField(choices=[('takeover', 'Takeover'), ('recovery', 'Recovery'), ('stale_write', 'Stale Write'), ('lost_writes', 'Lost Writes')]),
        ),
        migrations.AddField(
            model_name="run", name="request_id", field=models.UUIDField(null=True)
        ),
        migrations.RunSQL([ERA], NO_ERA),
    ]
