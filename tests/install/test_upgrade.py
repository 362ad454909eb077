import os
import subprocess

import psycopg
import pytest

from tests.support.servers import INTERLOCK
from tests.support.waiting import wait_for

# Keeps a migration that adds tables and indexes from being recorded, after all its other work.
TRAP = """
CREATE FUNCTION trap() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END';
CREATE TRIGGER trap BEFORE INSERT ON django_migrations FOR EACH ROW
    WHEN (NEW.name = '0007_state_migrations') EXECUTE FUNCTION trap();
SELECT pg_advisory_lock(1)
"""
TRAPPED = """
SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'
"""
THREAD = """
WITH client AS (INSERT INTO consistency_client (name) VALUES ('shop') RETURNING id)
INSERT INTO consistency_thread (client_id, thread_id, metadata) SELECT id, 'kept', '' FROM client
"""
APPLIED = "SELECT app, name FROM django_migrations ORDER BY app, name"


@pytest.mark.soak
def test_upgrade_that_is_cut_short_can_be_repeated(servers):
    url, _ = servers.fresh_urls()
    migrate, env = [*INTERLOCK, "migrate", "-v0"], os.environ | {"DATABASE_URL": url}

    with psycopg.connect(url, autocommit=True) as old:
        expected = old.execute(APPLIED).fetchall()
        subprocess.run([*migrate, "consistency", "0006"], env=env, check=True)
        old.execute(THREAD)
        old.execute(TRAP)
        with subprocess.Popen(migrate, env=env) as upgrade:
            try:
                ((backend,),) = wait_for(lambda: old.execute(TRAPPED).fetchall(), 60)
            finally:
                upgrade.kill()
        old.execute("SELECT pg_terminate_backend(%s, 20000)", [backend])
        old.execute("SELECT pg_advisory_unlock(1)")

        subprocess.run(migrate, env=env, check=True)

        assert old.execute(APPLIED).fetchall() == expected
        assert old.execute("SELECT thread_id FROM consistency_thread").fetchall() == [("kept",)]
