"""`reencrypt` says that no other key is needed only if no process may still write with one."""

import secrets
import subprocess

import httpx
import psycopg
import pytest

from consistency.base.encryption_keys import SETTING
from tests.faults.rig import frozen
from tests.support.cluster import GRAPHS, Cluster
from tests.support.release import release_env
from tests.support.servers import INTERLOCK
from tests.support.waiting import wait_for

OLD, NEW = secrets.token_hex(32), secrets.token_hex(32)
DONE = "No other key is needed"
IS_HELD_UP = "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'portal_storeitem'::regclass"


@pytest.fixture
def cluster(servers, tmp_path):
    """Its commands write with the new key. No process has started."""
    cluster = Cluster(servers, tmp_path, GRAPHS / "encrypted.json", env={SETTING: f"{NEW},{OLD}"})
    yield cluster
    cluster.__exit__()


def refusal(cluster):
    done = cluster.command("reencrypt", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "Keep all the keys" in done.stderr
    return done.stderr


def keys_in_use(cluster):
    return len(cluster.sql("SELECT id FROM consistency_keyinuse"))


def test_it_refuses_beside_the_old_key_and_one_that_wakes_up_keeps_its_key_in_use(cluster):
    worker = cluster.start_worker(env={SETTING: f"{OLD},{NEW}"}, wait=False)
    web = cluster.start_web(env={SETTING: OLD})
    cluster.wait_for_worker(worker)

    with frozen(web.pid):
        assert f"(pid {worker.pid}) writes with key" in refusal(cluster)
    cluster.kill(worker)
    assert f"(pid {web.pid}) writes with key" in refusal(cluster)
    assert keys_in_use(cluster) == 1  # Or the old setting could no longer start.

    with frozen(web.pid):
        assert DONE in cluster.command("reencrypt").stdout
        assert keys_in_use(cluster) == 1
    wait_for(lambda: keys_in_use(cluster) == 2)


@pytest.mark.soak
def test_it_refuses_if_a_command_came_and_went_with_another_key_meanwhile(cluster):
    options = {"env": cluster.env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with psycopg.connect(cluster.database_url, application_name="test") as holder:
        holder.execute("LOCK TABLE portal_storeitem")
        with subprocess.Popen([*INTERLOCK, "reencrypt"], text=True, **options) as rewrite:
            try:
                wait_for(lambda: cluster.sql(IS_HELD_UP), 60)
                cluster.env[SETTING] = f"{OLD},{NEW}"
                cluster.new_key("shop")
            finally:
                holder.close()
            said = rewrite.stdout.read()

    assert (rewrite.returncode, DONE in said, "keys on " in said) == (1, False, True), said
    assert keys_in_use(cluster) == 2


@pytest.mark.soak
def test_it_refuses_beside_the_first_release_which_records_no_key(cluster, tmp_path):
    first = release_env(tmp_path / "release") | {SETTING: OLD}
    worker = cluster.start_worker(env=first, wait=False)
    web = cluster.start_web(env=first)
    cluster.wait_for_worker(worker)

    assert "as release 0.1.0 does" in refusal(cluster)
    cluster.kill(worker)
    httpx.get(f"{web.url}/ready")
    assert "as release 0.1.0 does" in refusal(cluster)


@pytest.mark.soak
def test_it_finds_a_worker_of_the_first_release_whose_connections_have_a_name(cluster, tmp_path):
    first = release_env(tmp_path / "release") | {SETTING: OLD, "PGAPPNAME": "shop"}
    worker = cluster.start_worker(env=first)

    assert f"(pid {worker.pid}) does not say which key" in refusal(cluster)
