"""A dump that is restored elsewhere acts only once an admin has confirmed."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from portal.stack import postgres_account
from portal.stack.ports import free_port
from portal.stack.postgres import PrivatePostgres
from tests.effects.threads import OnWorker
from tests.failover.shop import EFFECTS, Shop
from tests.faults.rig import BRISK, Rig, beats
from tests.notices.receivers import receiving
from tests.support.browser import Operator, admin_page, chromium
from tests.support.cluster import GRAPHS
from tests.support.manual import code_in
from tests.support.servers import INTERLOCK, with_path
from tests.support.standby import ask, program
from tests.support.waiting import wait_for

HELD_SINCE = "SELECT held_since FROM consistency_era()"


def follow_manual(block, folder, env):
    """Run one of the procedure's blocks, and return what it printed."""
    script = code_in("docs/how-to/restore-a-backup.md", "sh", under="Restoring a backup")[block]
    env = env | {"PATH": f"{Path(INTERLOCK[0]).parent}:{os.environ['PATH']}"}
    command = ["sh", "-ec", script]
    return subprocess.check_output(
        command, cwd=folder, env=env, stdin=subprocess.DEVNULL, text=True
    )


def empty_copy_of(rig, folder):
    copy = Rig(rig.servers, folder, config=GRAPHS / "failover.json", env=BRISK)
    copy.api_key, copy.login = rig.api_key, rig.login
    copy.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return copy


def move(threads, rig):
    for thread in threads:
        thread.rig = thread.last.rig = rig


def test_restored_dump_sends_nothing_until_it_is_confirmed(rig, tmp_path):
    running, waiting = Shop(rig).start(), OnWorker(rig, "reviewed")
    running.reaches("begun")
    waiting.run()
    cron = rig.sdk.crons.create("harmless", schedule="0 0 1 1 *", input={"order": "cron"})
    follow_manual(0, tmp_path, rig.env)
    running.finish()
    rig.operator.decide(waiting.id, "approve")
    rig.sdk.crons.delete(cron["cron_id"])

    copy = empty_copy_of(rig, tmp_path)
    shown = follow_manual(1, tmp_path, copy.env)
    assert f"shop: run {running.last.id}" in shown
    assert f"pay in thread {waiting.id}" in shown
    # As if the backup were a day old.
    copy.sql("UPDATE portal_cron SET next_run_date = now()")
    copy.sql("UPDATE consistency_run SET deadline = deadline - interval '1 day'")
    copy.sql("UPDATE consistency_worker SET heartbeat_at = heartbeat_at - interval '1 day'")

    with copy, receiving() as receiver:
        copy.operator = Operator(copy)
        move([running, waiting], copy)
        assert copy.problems().keys() == {"restore"}
        assert "This database is a restored copy" in copy.operator.read("/admin/")
        # What calls no effect runs, and what does is held there.
        assert OnWorker(copy, "harmless").run() == "success"
        hook = {"name": "d", "channel": "webhook", "new_url": receiver.url, "is_active": "on"}
        copy.operator.post("/admin/portal/destination/add/", **hook, events="action.decided")
        (action,) = copy.operator.waiting(waiting.id)
        copy.operator.post(action.path, verdict="approve")
        held = "SELECT 1 FROM consistency_run WHERE status = 'pending' AND attempt > 0"
        wait_for(lambda: len(copy.sql(held)) == 2, 20)
        beats(copy, 5)

        assert (running.calls(), waiting.calls(), receiver.posts) == (EFFECTS, ["pay"], [])
        assert copy.sql("SELECT last_fired_at FROM portal_cron") == [(None,)]
        thread_page = f"/admin/consistency/thread/{waiting.row().id}/change/"
        assert "waits for an admin to confirm" in copy.operator.read(thread_page)

        shown = follow_manual(2, tmp_path, copy.env)

        assert 'pay {"order":"A1","card":"**********"}' in shown
        running.finish()
        assert (waiting.ending(), copy.problems()) == ("success", {})
        wait_for(lambda: receiver.posts)
        wait_for(lambda: copy.sql("SELECT last_fired_at FROM portal_cron") != [(None,)])
        assert "restore.confirmed" in copy.operator.read("/admin/audit/")
    assert (running.calls(), running.acted_on()) == (EFFECTS * 2, EFFECTS)
    assert (len(waiting.calls()), len({*waiting.calls("key")})) == (2, 1)
    assert rig.problems() == {}


def test_copy_of_the_files_is_held_by_command_and_confirmed_by_an_admin_only(rig, tmp_path):
    rig.command("restore", "hold")
    thread = Shop(rig).begin().start()
    wait_for(lambda: thread.last.causes() == ["handover"])
    operator = Operator.with_permissions(rig, "operator", "view_run", "change_run")
    assert operator.post("/admin/restore/").status_code == 403

    with chromium() as browser, admin_page(browser, rig, rig.operator) as page:
        page.goto("/admin/")
        page.get_by_role("link", name="See what is about to be sent").click()
        expect(page.get_by_role("region", name="Runs that will go on")).to_contain_text(thread.id)
        assert thread.calls() == []
        page.get_by_role("button", name="Confirm the restore").click()
        expect(page.get_by_text("Effects, crons and notices go ahead.")).to_be_visible()

    thread.finish()
    assert thread.calls() == EFFECTS
    assert "Nothing is held" in rig.command("restore", "confirm").stdout


@pytest.fixture
def checked_in(rig, tmp_path):
    """A server of its own, with a database that a process has used."""
    server = PrivatePostgres(tmp_path / "old", "password", free_port())
    server.start()
    try:
        schema = subprocess.check_output(["pg_dump", "--schema-only", rig.database_url])
        subprocess.run(["psql", "-Xq", server.url], input=schema, check=True, capture_output=True)
        assert ask(server, HELD_SINCE) is None
        yield server
    finally:
        server.stop()


def test_database_made_from_a_template_is_held_and_a_rewritten_one_is_not(checked_in):
    ask(checked_in, "CREATE DATABASE copy TEMPLATE interlock")
    ask(checked_in, "VACUUM FULL FREEZE")

    copy = SimpleNamespace(url=with_path(checked_in.url, "copy"))
    assert (ask(checked_in, HELD_SINCE), bool(ask(copy, HELD_SINCE))) == (None, True)


@contextlib.contextmanager
def upgraded(old):
    """By `pg_upgrade`, which needs folders that the server's account can reach by their paths."""
    with tempfile.TemporaryDirectory() as name:
        folder, programs_at = Path(name), program("postgres").parent
        new = PrivatePostgres(folder, old.password, free_port())
        with new.log.open("ab") as log:
            new._create_cluster(log)
        shutil.copytree(old.data, folder / "old")
        for data in (folder / "old", new.data):
            (data / "pg_hba.conf").write_text("local all all trust\nhost all all all trust\n")
        postgres_account.hand_over(folder)
        options = ["-b", programs_at, "-d", folder / "old", "-D", new.data, "-U", "interlock", "-N"]
        user = postgres_account.account()
        command = [programs_at / "pg_upgrade", *options]
        subprocess.run(command, cwd=folder, user=user and user.pw_uid, check=True)
        new.start()
        try:
            yield new
        finally:
            new.stop()


@pytest.mark.soak
def test_pg_upgrade_holds_nothing(checked_in):
    name = "SELECT name, (pg_control_system()).system_identifier FROM consistency_era()"
    before = ask(checked_in, f"SELECT row_to_json(own) FROM ({name}) AS own")
    ask(checked_in, "VACUUM FREEZE")
    checked_in.stop()
    with upgraded(checked_in) as new:
        after = ask(new, f"SELECT row_to_json(own) FROM ({name}) AS own")
        assert ask(new, HELD_SINCE) is None
    assert after["name"] == before["name"]
    assert after["system_identifier"] != before["system_identifier"]
