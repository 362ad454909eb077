"""A caller that still sends a field's old name is refused, by whichever way it comes in."""

import pytest
from langgraph_sdk.errors import UnprocessableEntityError

from tests.support.waiting import wait_for
from tests.versions.served.payouts import CARD, deploy_version_2

OLD = {"cents": 10000, "discount": 4000}
YEARLY = "0 0 1 7 *"
STEPS = [{"updates": [{"values": OLD, "as_node": "__start__"}]}]
WAYS_IN = {
    "run": lambda sdk, thread: sdk.runs.create(thread, "checkout", input=OLD),
    "stateless": lambda sdk, _: sdk.runs.create(None, "checkout", input=OLD),
    "batch": lambda sdk, _: sdk.runs.create_batch(
        [{"assistant_id": "checkout", "input": each} for each in ({"cents": 1}, OLD)]
    ),
    "cron": lambda sdk, _: sdk.crons.create("checkout", schedule=YEARLY, input=OLD),
    "update": lambda sdk, thread: sdk.runs.create(
        thread, "checkout", command={"update": OLD, "goto": "work"}
    ),
    "send": lambda sdk, thread: sdk.runs.create(
        thread, "checkout", command={"goto": {"node": "work", "input": OLD}}
    ),
    "edit": lambda sdk, thread: sdk.threads.update_state(thread, OLD),
    "supersteps": lambda sdk, _: sdk.threads.create(graph_id="checkout", supersteps=STEPS),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_old_name_is_refused_with_the_new_one(cluster, way):
    thread = cluster.sdk.threads.create(graph_id="checkout")["thread_id"]
    runs = cluster.sql("SELECT max(id) FROM consistency_run")

    with pytest.raises(UnprocessableEntityError, match=r"'discount'.*Use 'discount_cents'"):
        WAYS_IN[way](cluster.sdk, thread)

    assert cluster.sql("SELECT max(id) FROM consistency_run") == runs


def test_null_ignored_and_chat_keys_are_let_by(cluster):
    sent = {"cents": 10000, "discount_cents": 4000, "discount": None, "trace": "abc"}
    assert cluster.sdk.runs.wait(None, "checkout", input=sent)["charged"] == 6000
    assert cluster.sdk.runs.wait(None, "chat", input={"text": "hi", "ui": 1}) == {"text": "hi"}


def test_cron_from_before_a_rename_still_starts_its_run(cluster):
    sent = {"amount": 5, "card": CARD}
    cron = cluster.sdk.crons.create("payout", schedule=YEARLY, input=sent)["cron_id"]
    deploy_version_2(cluster)

    cluster.sql("UPDATE portal_cron SET next_run_date = now() WHERE cron_id = %s", cron)

    fired = "SELECT * FROM portal_cron WHERE cron_id = %s AND last_fired_at IS NOT NULL"
    (row,) = wait_for(lambda: cluster.sql(fired, cron))
    ended = "SELECT status FROM consistency_run WHERE run_id = %s AND finished_at IS NOT NULL"
    assert wait_for(lambda: cluster.sql(ended, row.last_run_id)) == [("success",)]


def test_request_accepted_before_a_rename_gets_its_run_when_repeated(cluster):
    path = f"/threads/{cluster.new_thread()}/runs"
    body = {"assistant_id": "payout", "input": {"amount": 5, "card": CARD}}

    def send(key):
        return cluster.http.post(path, json=body, headers={"Idempotency-Key": key})

    first = send("first").json()
    deploy_version_2(cluster)

    assert send("first").json()["run_id"] == first["run_id"]
    assert send("second").status_code == 422
