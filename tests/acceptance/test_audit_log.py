"""What operators do reaches the audit log, and an auditor can find it there."""

import json

from tests.support.browser import Operator, text_of
from tests.support.waiting import wait_for

AUDIT = "/admin/audit/"


def entries(operator, query):
    """Exported as by the page's button: each entry's event, actor and detail."""
    rows = map(json.loads, operator.post(f"{AUDIT}?{query}", export="jsonl").text.splitlines())
    return [(row["event"], row["actor"], json.loads(row["detail"])) for row in rows]


def test_decisions_retries_cancels_and_pauses_are_recorded(pauses, operator, tmp_path):
    thread, runs = pauses.new_thread(), pauses.sdk.runs
    runs.wait(thread, "refund", input={"given": "12.50"})
    operator.decide(thread, "approve", comment="<b>fine</b>")
    failed = runs.create(thread, "fragile", input={"given": str(tmp_path / "file")})["run_id"]
    wait_for(lambda: runs.get(thread, failed)["status"] == "error")
    (row,) = pauses.sql("SELECT id FROM consistency_run WHERE run_id = %s", failed)
    operator.post("/admin/graphs/", pause="fragile")
    operator.post(f"/admin/consistency/run/{row.id}/change/", action="retry")
    runs.cancel(thread, runs.list(thread)[0]["run_id"])
    runs.cancel(thread, failed)  # It has finished, so nothing changes.
    operator.post("/admin/graphs/", resume="fragile")

    approved, retried, cancelled = entries(operator, f"q={thread}")
    assert approved[:2] == ("action.approved", "admin")
    assert approved[2]["saw"][0]["args"]["amount"] == "12.50"
    assert retried[:2] == ("run.retried", "admin")
    assert cancelled[:2] == ("run.cancelled", f"default (key {pauses.api_key[:12]})")
    assert [each[:2] for each in entries(operator, "q=graph+fragile")[-2:]] == [
        ("graph.paused", "admin"),
        ("graph.resumed", "admin"),
    ]
    assert entries(operator, "event=audit")[-1][2]["of"]["search"] == "graph fragile"

    found = f"{AUDIT}?q={thread}&event=action.approved"
    assert "action.approved" in operator.read(found)
    assert "run.retried" not in operator.read(found)
    position = json.loads(operator.post(found, export="jsonl").text)["position"]
    shown = operator.read(f"{AUDIT}{position}/")
    assert "comment <b>fine</b>" in shown
    assert "As shown: refund Refund order 7. amount 12.50" in shown


def test_users_groups_and_keys_are_recorded_without_their_secrets(pauses, operator):
    def path_of(kind, name):
        column = "username" if kind == "user" else "name"
        (row,) = pauses.sql(f"SELECT id FROM auth_{kind} WHERE {column} = %s", name)
        return row.id, f"/admin/auth/{kind}/{row.id}/"

    passwords = dict.fromkeys(["password1", "password2"], "a rare passphrase")
    operator.post("/admin/auth/group/add/", name="auditees")
    group, group_path = path_of("group", "auditees")
    added = operator.post("/admin/auth/user/add/", username="audited", **passwords)
    assert "added successfully" in text_of(added), text_of(added)
    user, user_path = path_of("user", "audited")
    assert pauses.sql("SELECT is_staff FROM auth_user WHERE id = %s", user) == [(True,)]
    joined = {"date_joined_0": "2026-01-01", "date_joined_1": "00:00"}
    operator.post(f"{user_path}change/", username="audited", groups=group, is_active="on", **joined)
    operator.post(f"{user_path}password/", **passwords)
    operator.post(f"{user_path}password/", password1="does not", password2="match")
    operator.post(
        "/admin/auth/group/", action="delete_selected", _selected_action=group, post="yes"
    )
    key = pauses.command("keys", "create", "audited", "--owner", "audited").stdout.strip()
    (row,) = pauses.sql("SELECT * FROM portal_apikey WHERE owner_id = %s", user)
    operator.post(f"/admin/portal/apikey/{row.id}/change/", scopes=row.scopes, owner="")
    operator.post("/admin/portal/apikey/", action="revoke", _selected_action=row.id, index=0)

    of_user, of_key = entries(operator, "q=user+audited"), entries(operator, f"q=key+{row.prefix}")
    of_group = entries(operator, "q=group+auditees")
    assert [event for event, *_ in of_user + of_group + of_key] == [
        *("user.created", "user.changed", "user.password_changed"),
        *("group.created", "group.deleted"),
        *("key.created", "key.changed", "key.revoked"),
    ]
    assert [of_user[1][2][when]["groups"] for when in ("before", "after")] == [[], ["auditees"]]
    assert of_key[0][1].endswith("(command line)")
    assert of_key[1][2]["before"] == {"owner": "audited"}
    assert operator.http.get(f"{group_path}change/").url.path == "/admin/"
    everything = operator.post(AUDIT, export="csv").text
    assert "key.revoked" in everything
    assert not [each for each in (key, row.digest, "pbkdf2", "passphrase") if each in everything]


def test_outsider_is_recorded_but_cannot_read_and_a_bad_filter_is_named(pauses, operator):
    outsider = Operator.with_permissions(pauses, "no-auditor", "view_run")
    replies = [outsider.http.get(AUDIT), outsider.http.get(f"{AUDIT}1/")]
    replies.append(outsider.post(AUDIT, export="csv"))
    assert [reply.status_code for reply in replies] == [403] * 3
    new = dict.fromkeys(["new_password1", "new_password2"], "a rare passphrase")
    for old in ("wrong", "password"):
        outsider.post("/admin/password_change/", old_password=old, **new)
    assert entries(operator, "q=no-auditor") == [("user.password_changed", "no-auditor", {})]
    for query in ("since=1/2/26", "q=%00", "before=x", "since=2026-02-01&until=2026-01-01"):
        reply = operator.post(f"{AUDIT}?{query}", export="csv")
        assert reply.status_code == 400, query
    assert "The last day is before the first." in text_of(reply)
