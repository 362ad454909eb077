"""With encryption on, a dump shows no credential and no content, whichever release stored it."""

import gzip
import html
import re
import secrets

import httpx
import pytest
from standardwebhooks import Webhook

from consistency.base.encryption_keys import SETTING
from tests.notices.receivers import receiving
from tests.stored.credentials import DESTINATIONS, OLD_MARKER, SIGNING, add_credentials, metadata_of
from tests.stored.dumps import FOLDER, KEY, cluster_at, dump, restart, restore, tables_in
from tests.support.waiting import wait_for

NEW_MARKER = "written-after-the-upgrade"
PAUSED = "An admin has paused this cron."
SEALED = {"consistency_run", "consistency_thread", "portal_assistantversion", "portal_cron"}
SEALED |= {"portal_destination", "portal_storeitem"}


@pytest.fixture
def receiver():
    with receiving() as started:
        yield started


@pytest.fixture
def cluster(servers, tmp_path, receiver):
    cluster = cluster_at(servers, tmp_path, 3, KEY)
    cluster.env |= SIGNING
    restore(cluster, gzip.decompress((FOLDER / "credentials-0.1.0.sql.gz").read_bytes()).decode())
    cluster.command("migrate")
    move = "UPDATE portal_destination SET url = regexp_replace(url, '^http://[^/]+', %s)"
    cluster.sql(move, receiver.url)
    cluster.sql("UPDATE django_session SET expire_date = now() + interval '1 day'")
    cluster.sql("UPDATE portal_notice SET finished_at = now()")
    cluster.sql("UPDATE portal_cron SET next_run_date = now() + interval '1 day'")
    ((cluster.old_cookie,),) = cluster.sql("SELECT session_key FROM django_session")
    cluster.old_secrets = [row.secret for row in cluster.sql("SELECT * FROM portal_destination")]
    with cluster:
        yield cluster


def is_logged_in(cluster, cookie):
    return httpx.get(f"{cluster.url}/admin/", cookies={"sessionid": cookie}).is_success


def secret_of(operator, destination):
    page = operator.post(f"{DESTINATIONS}{destination}/secret/").text
    return html.unescape(re.search("whsec_[^<]+", page)[0])


def add_other_content(cluster, marker):
    """Whatever else a client or its graph can put a text in, apart from ids and names."""
    sdk, settings = cluster.sdk, {"config": {"configurable": {marker: marker}, "tags": [marker]}}
    sdk.assistants.create("orders", description=marker, context={"card": marker})
    thread = sdk.threads.create(metadata={"graph_id": "never-run"})["thread_id"]
    sdk.threads.update(thread, metadata={marker: {"list": [marker]}})
    assert sdk.threads.count(metadata={"graph_id": "never-run", marker: {"list": [marker]}}) == 1
    sdk.runs.wait(thread, "orders", input={"card": marker}, **settings)
    sdk.runs.wait(thread, "orders", command={"resume": marker}, metadata={marker: marker})
    failing = cluster.new_thread()
    sdk.runs.wait(failing, "orders", input={"card": f"declined {marker}"}, raise_error=False)
    sdk.threads.update_state(failing, {"card": marker}, as_node="price")
    sdk.threads.copy(failing)


def check_that_all_opens(cluster, operator, receiver):
    sdk = cluster.sdk
    hooks = cluster.sql("SELECT id FROM portal_destination WHERE channel = 'webhook' ORDER BY id")
    assert secret_of(operator, hooks[0].id) in cluster.old_secrets
    for marker, hook in zip((OLD_MARKER, NEW_MARKER), hooks, strict=True):
        receiver.posts.clear()
        operator.post(f"{DESTINATIONS}{hook.id}/test/")
        found = sdk.store.search_items(["cards"], filter={"card": marker, "n": {"$gte": 1}})
        assert [each["key"] for each in found["items"]] == ["2", "1"]
        for kind in (sdk.assistants, sdk.crons, sdk.threads):
            (one,) = kind.search(metadata={"label": marker, "size": 2.0})
            assert one["metadata"].items() >= metadata_of(marker).items()
            assert kind.search(metadata={"label": marker, "size": "2"}) == []
        (run,) = sdk.runs.list(one["thread_id"])
        assert run["run_id"][:8] in operator.read("/admin/consistency/run/?q=size=2")
        assert run["run_id"][:8] in operator.read(f"/admin/consistency/run/?q=label={marker}")
        (post,) = wait_for(lambda: receiver.posts)
        assert post.path == f"/{marker}"
        assert Webhook(secret_of(operator, hook.id)).verify(post.body, post.headers)
    assert {each["last_error"] for each in sdk.crons.search()} == {PAUSED}
    ((cron,),) = cluster.sql("SELECT max(id) FROM portal_cron")
    assert PAUSED in operator.read(f"/admin/portal/cron/{cron}/change/")
    assert operator.read("/admin/portal/notice/").count("HTTP 204") >= 2
    assert is_logged_in(cluster, cluster.old_cookie)


def check_that_nothing_shows(cluster):
    script = dump(cluster)
    for text in (OLD_MARKER, NEW_MARKER, "whsec_", "HTTP 204", PAUSED, cluster.old_cookie):
        assert tables_in(script, text) == set()
    for row in cluster.sql("SELECT session_key FROM django_session"):
        assert not is_logged_in(cluster, row.session_key)


def test_new_rows_are_sealed_at_once_and_those_of_0_1_0_by_reencrypt(cluster, receiver):
    operator = add_credentials(cluster, receiver, NEW_MARKER)
    add_other_content(cluster, NEW_MARKER)

    script = dump(cluster)
    assert tables_in(script, OLD_MARKER) >= SEALED
    assert tables_in(script, NEW_MARKER) == set()
    assert (script.count("whsec_"), script.count("HTTP 204")) == (len(cluster.old_secrets), 1)
    assert operator.http.cookies["sessionid"] not in script
    assert script.count(PAUSED) == 1
    check_that_all_opens(cluster, operator, receiver)

    assert "No other key is needed" in cluster.command("reencrypt").stdout

    check_that_nothing_shows(cluster)
    check_that_all_opens(cluster, operator, receiver)


@pytest.mark.soak
def test_sealed_rows_follow_a_rotation_and_the_end_of_encryption(cluster, receiver):
    operator, new = add_credentials(cluster, receiver, NEW_MARKER), secrets.token_hex(32)

    for first, second in [(new, KEY), ("none", new)]:
        restart(cluster, **{SETTING: f"{first},{second}"})
        check_that_all_opens(cluster, operator, receiver)
        cluster.command("reencrypt")
        assert "Rewrote 0 values" in cluster.command("reencrypt").stdout
        restart(cluster, **{SETTING: first})
        check_that_all_opens(cluster, operator, receiver)
        if first == new:
            check_that_nothing_shows(cluster)

    script = dump(cluster)
    assert tables_in(script, NEW_MARKER) >= SEALED
    assert "sealed:" not in script
