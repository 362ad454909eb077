import json

from tests.notices.receivers import receiving
from tests.support.browser import Operator
from tests.support.waiting import wait_for

SECRET = "hush-7f3a91"


def test_secrets_of_a_failed_run_reach_no_log_page_checkpoint_or_reply(cluster, cases):
    root, sdk = Operator(cluster), cluster.sdk
    settings = {"configurable": {"api_key": SECRET, "innocent_name": SECRET}}
    with receiving() as receiver:
        hook = {"name": "secret", "channel": "webhook", "is_active": "on"}
        hook |= {"new_url": f"{receiver.url}/{SECRET}?token={SECRET}", "events": "action.expired"}
        root.post("/admin/portal/destination/add/", **hook)
        ((destination,),) = cluster.sql("SELECT id FROM portal_destination WHERE name = 'secret'")
        root.post(f"/admin/portal/destination/{destination}/test/")
        wait_for(lambda: receiver.posts)
    headers = {"Authorization": f"Bearer {SECRET}", "X-Token": SECRET}
    modes = ["values", "debug", "checkpoints", "tasks", "messages-tuple"]
    case = cases.failed(
        config=settings,
        context={"token": SECRET},
        headers=headers,
        stream_mode=modes,
        stream_resumable=True,
    )
    run = f"/threads/{case.thread}/runs/{case.run_id}"

    replies = [
        cluster.http.get(path).raise_for_status().text
        for path in (run, f"{run}/join", f"{run}/stream?stream_mode=", f"/threads/{case.thread}")
    ]
    replies.append(json.dumps(sdk.threads.get_history(case.thread)))
    replies.append(cluster.http.get(f"/threads/{case.thread}?token={SECRET}").text)
    pages = [case.page, f"/admin/consistency/run/{case.run_key}/change/", "/admin/failures/"]
    pages += [f"/admin/portal/destination/{destination}/change/", "/admin/portal/notice/"]
    shown = {page: root.http.get(page).raise_for_status().text for page in pages}
    shown["audit"] = root.post("/admin/audit/", export="jsonl").text
    shown["checkpoints"] = str(cluster.sql("SELECT * FROM consistency_checkpoint"))
    shown["log"] = cluster.log.read_text()

    assert "mail server refused" in replies[1]
    assert "send_receipt" in replies[2]
    assert not [reply for reply in replies if SECRET in reply or "console.py" in reply]
    assert not [name for name, text in shown.items() if SECRET in text]
    assert cluster.api_key not in shown["log"]
    assert cluster.login["password"] not in shown["log"]


def test_client_cannot_switch_tracing_on(cluster, cases, langsmith):
    trace = "20260101T000000000000Z00000000-0000-4000-8000-000000000000"
    asks = {"langsmith-trace": trace, "langsmith_project": "p", "LANGSMITH_TRACING": "true"}
    config = {"configurable": asks, "metadata": asks}
    tracer = {"project_name": "p"}

    cases.start("idle", config=config, headers={"langsmith-trace": trace}, langsmith_tracing=tracer)
    body = {"assistant_id": "support", "config": {"callbacks": ["langsmith"]}}

    assert cluster.http.post("/runs", json=body).status_code == 422
    assert not langsmith.connections


def test_factory_that_quotes_a_secret_is_logged_without_it(cluster):
    body = {"assistant_id": "careless", "config": {"configurable": {"api_key": SECRET}}}

    reply = cluster.http.post("/runs", json=body | {"interrupt_before": ["refund"]})

    assert reply.json() == {"detail": "The server failed. Its log has the cause."}
    assert "The factory of careless raised ValueError at" in cluster.log.read_text()
    assert SECRET not in cluster.log.read_text()
