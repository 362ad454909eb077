from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from langgraph_sdk.errors import NotFoundError, PermissionDeniedError, UnprocessableEntityError

from tests.support.browser import Operator
from tests.support.waiting import wait_for

# Leap days on a Sunday: it never comes due by itself.
RARE = {"schedule": "0 9 29 2 */8", "input": {"text": "hello"}}


def fire(user, *crons):
    """Make them overdue by a year, and return them as they are after that firing."""
    ids = [cron["cron_id"] for cron in crons]
    these = "WHERE cron_id = ANY(%s::uuid[])"
    user.cluster.sql(f"UPDATE portal_cron SET next_run_date = now() - interval '1y' {these}", ids)
    overdue = f"SELECT 1 FROM portal_cron {these} AND next_run_date < now()"
    wait_for(lambda: not user.cluster.sql(overdue, ids), 40, "the crons fire")
    found = {cron["cron_id"]: cron for cron in user.with_scopes("read").crons.search(limit=100)}
    return [found[each] for each in ids]


def on_new_thread(user, assistant="echo", **options):
    return user.crons.create_for_thread(user.new_thread(), assistant, **RARE | options)


def test_missed_firings_make_one_run_with_the_assistants_current_settings(me):
    assistant = me.assistants.create("echo")["assistant_id"]
    crons = [on_new_thread(me, assistant, metadata={"n": n}) for n in range(8)]
    me.assistants.update(assistant, config={"configurable": {"model": "large"}})

    for cron, fired in zip(crons, fire(me, *crons), strict=True):
        (run,) = me.runs.list(cron["thread_id"])
        assert run["metadata"] == cron["metadata"] | {"cron_id": cron["cron_id"]}
        assert (fired["last_run_id"], fired["last_error"]) == (run["run_id"], None)
        assert fired["next_run_date"] == cron["next_run_date"]
    assert me.runs.join(run["thread_id"], run["run_id"])["seen"]["model"] == "large"
    me.assistants.delete(assistant)
    assert me.crons.count() == 0


def test_two_workers_that_both_take_a_firing_start_one_run(me, cluster):
    cron = on_new_thread(me)
    this, thread = f"WHERE cron_id = '{cron['cron_id']}'", cron["thread_id"]
    blocked = """SELECT 1 FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event_type = 'Lock'"""

    def both_are_firing():
        cluster.sql(f"UPDATE portal_cron SET claimed_until = NULL {this}")
        return len(cluster.sql(blocked)) == 2

    with psycopg.connect(cluster.database_url) as holder:
        holder.execute("SELECT FROM consistency_thread WHERE thread_id = %s FOR SHARE", [thread])
        cluster.sql(f"UPDATE portal_cron SET next_run_date = now() {this}")
        wait_for(both_are_firing, 20, "both workers wait for the thread")
    # This queues for the thread's row behind both.
    me.run("echo", thread)

    assert len([run for run in me.runs.list(thread) if run["metadata"]]) == 1


def test_cron_without_a_thread_keeps_its_threads_only_if_asked(me, cluster):
    kept = me.crons.create("echo", on_run_completed="keep", **RARE)
    fire(me, kept, me.crons.create("remember", **RARE))

    wait_for(lambda: me.store.get_item(["notes"], "sync"), 20, "the run has run")
    mine = "WHERE client_id = (SELECT id FROM consistency_client WHERE name = %s)"

    def one_is_left():
        cluster.sql(f"UPDATE consistency_thread SET updated_at = '2000-01-01' {mine}", me.name)
        return cluster.sql(f"SELECT graph_id FROM consistency_thread {mine}", me.name) == [
            ("echo",)
        ]

    wait_for(one_is_left, 40, "the other thread is deleted")


def test_cron_is_changed_found_and_deleted_by_its_client_alone(me, stranger):
    end, once = datetime.now(UTC) + timedelta(days=36500), {"Idempotency-Key": "once"}
    options = RARE | {"end_time": end, "metadata": {"a": 1}, "headers": once}
    cron_id = me.crons.create("echo", **options)["cron_id"]
    assert me.crons.create("echo", **options)["cron_id"] == cron_id
    other = on_new_thread(me, "nested", enabled=False)

    cron = me.crons.update(cron_id, timezone="Asia/Tokyo", metadata={"b": 2})
    assert datetime.fromisoformat(cron["next_run_date"]).hour == 0
    assert (cron["metadata"], datetime.fromisoformat(cron["end_time"])) == ({"a": 1, "b": 2}, end)
    assert me.crons.update(cron_id, end_time=None)["end_time"] is None
    assert me.crons.search(enabled=False, select=["next_run_date"]) == [{"next_run_date": None}]
    assert me.crons.search(sort_by="next_run_date")[0]["cron_id"] == cron_id
    assert me.crons.count(assistant_id="echo") == me.crons.count(metadata={"b": 2}) == 1
    assert (me.crons.count(thread_id=other["thread_id"]), me.crons.count()) == (1, 2)

    assert stranger.crons.count() == 0
    for reach in (stranger.crons.delete, lambda cron: stranger.crons.update(cron, enabled=False)):
        with pytest.raises(NotFoundError):
            reach(cron_id)
    me.crons.delete(cron_id)
    assert me.crons.count() == 1


def test_bad_cron_is_refused_by_name(me):
    for name, options in {
        "schedule": {"schedule": "every day"},
        "timezone": {"timezone": "Paris"},
        "end_time": {"end_time": datetime.now(UTC)},
        "offset": {"end_time": datetime(2100, 1, 1)},
        "interrupt_after": {"interrupt_after": ["shwo"]},
        "webhook": {"webhook": "not a url"},
        "checkpoint_id": {"config": {"configurable": {"checkpoint_id": "1"}}},
    }.items():
        with pytest.raises(UnprocessableEntityError, match=name):
            me.crons.create("echo", **RARE | options)
    assert me.crons.count() == 0


def test_cron_can_do_only_what_its_key_and_the_policies_allow(me, cluster):
    plain, revoked, demoted = (me.with_scopes("read", "run") for _ in range(3))
    with pytest.raises(PermissionDeniedError, match="`steer`"):
        on_new_thread(plain, "gated", interrupt_before=["first"])
    # Made with a key that may pass gates, and then changed with one that may not.
    at_gate, at_policy = on_new_thread(me, "gated", input=None), on_new_thread(me, "governed")
    plain.crons.update(at_gate["cron_id"], metadata={"mine": True})
    me.run("gated", at_gate["thread_id"])
    me.run("governed", at_policy["thread_id"], input={"text": "pay"})
    keyless, scopeless = on_new_thread(revoked), on_new_thread(demoted)
    ended = on_new_thread(me)
    cluster.sql("UPDATE portal_apikey SET revoked_at = now() WHERE id = %s", revoked.key_id)
    cluster.sql("UPDATE portal_apikey SET scopes = '{read}' WHERE id = %s", demoted.key_id)
    past = "UPDATE portal_cron SET end_time = now() - interval '1 day' WHERE cron_id = %s"
    cluster.sql(past, ended["cron_id"])

    fired = fire(me, at_gate, at_policy, keyless, scopeless, ended)
    causes = ["`answer`", "waits for an operator", "revoked", "`run`", "end time"]
    for cron, cause in zip(fired, causes, strict=True):
        assert cause in cron["last_error"]
    assert [len(me.runs.list(cron["thread_id"])) for cron in fired] == [1, 1, 0, 0, 0]
    assert [bool(cron["next_run_date"]) for cron in fired] == [True, True, False, True, False]
    assert me.crons.update(keyless["cron_id"], enabled=True)["next_run_date"]


def test_admin_pauses_and_deletes_a_cron_on_the_record(me, cluster):
    cron = on_new_thread(me, config={"configurable": {"token": "hunter2"}})
    (row,) = cluster.sql("SELECT id FROM portal_cron WHERE cron_id = %s", cron["cron_id"])
    admin, page = Operator(cluster), f"/admin/portal/cron/{row.id}"
    viewer = Operator.in_groups(cluster, "viewer", "Viewer")

    assert "At 09:00" in viewer.read("/admin/portal/cron/")
    assert viewer.post(f"{page}/change/", is_paused="on").status_code == 403
    assert viewer.http.get("/admin/portal/cron/?searchable_metadata__a=1").status_code == 400
    assert "hunter2" not in admin.http.get(f"{page}/change/").raise_for_status().text
    admin.post(f"{page}/change/", is_paused="on").raise_for_status()
    me.crons.update(cron["cron_id"], enabled=True)
    assert "paused" in fire(me, cron)[0]["last_error"]
    admin.post(f"{page}/delete/", post="yes").raise_for_status()

    assert (me.crons.count(), me.runs.list(cron["thread_id"])) == (0, [])
    entries = cluster.sql(
        """SELECT event, data FROM consistency_auditentry AS entry
        JOIN consistency_auditdetail ON entry_id = entry.id WHERE subject = %s ORDER BY entry.id""",
        f"cron {cron['cron_id']}",
    )
    assert [entry.event for entry in entries] == ["cron.changed", "cron.deleted"]
    assert b"hunter2" not in entries[1].data
