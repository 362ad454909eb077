import contextlib
import json
import time

import httpx
import pytest
from langgraph_sdk.errors import NotFoundError, UnprocessableEntityError

from tests.support.browser import Operator
from tests.support.waiting import wait_for


@contextlib.contextmanager
def listening(cluster, thread, query="", last_id=None, web=0, key=None):
    """An open stream of the thread, as (event, data, id). It has begun when this yields."""
    headers = {"x-api-key": key or cluster.api_key} | (
        {"Last-Event-ID": last_id} if last_id else {}
    )
    url = f"{cluster.webs[web].url}/threads/{thread}/stream?{query}"
    with httpx.stream("GET", url, headers=headers, timeout=30) as response:
        assert response.status_code == 200
        yield events_in(response)


def events_in(response):
    fields, give_up_at = {}, time.monotonic() + 60
    for line in response.iter_lines():
        assert time.monotonic() < give_up_at
        name, _, value = line.partition(": ")
        fields[name] = value
        if not line:
            if "event" in fields:
                yield fields["event"], json.loads(fields["data"]), fields.get("id")
            fields = {}


def until_done(events, runs=1):
    heard = []
    while runs:
        heard.append(next(events))
        runs -= heard[-1][1].get("status") == "run_done"
    return heard


def without_ids(events):
    return [(name, data) for name, data, _ in events]


def start(cluster, thread, n=1, graph="doubler", **options):
    return cluster.sdk.runs.create(thread, graph, input={"n": n}, **options)["run_id"]


def began(run):
    return "metadata", {"run_id": run, "attempt": 1}


def done(run, status="success"):
    return "metadata", {"run_id": run, "status": "run_done", "run_status": status}


def test_later_runs_arrive_in_order_and_earlier_ones_do_not(cluster):
    thread = cluster.new_thread()
    cluster.sdk.runs.join(thread, start(cluster, thread, 9))
    with listening(cluster, thread) as events:
        good, bad = start(cluster, thread, stream_mode="updates"), start(cluster, thread, -1)

        assert without_ids(until_done(events, 2)) == [
            *(began(good), ("updates", {"double": {"n": 2}}), done(good)),
            *(began(bad), ("values", {"n": -1})),
            *(("error", {"error": "ValueError", "message": "negative"}), done(bad, "error")),
        ]


def test_stream_resumes_from_any_id_through_another_web_process(cluster):
    thread = cluster.new_thread()
    with listening(cluster, thread) as events:
        for n in range(3):
            start(cluster, thread, n, stream_resumable=True)
        whole = until_done(events, 3)

    for place, (_, _, last_id) in enumerate([(None, None, "-"), *whole[:-1]]):
        with listening(cluster, thread, last_id=last_id, web=1) as events:
            assert [next(events) for _ in whole[place:]] == whole[place:]


def test_lost_events_and_an_unknown_id_are_gaps(cluster):
    thread = cluster.new_thread()
    run = start(cluster, thread)
    list(cluster.sdk.runs.join_stream(thread, run))
    assert cluster.redis().delete(f"interlock:events:{run}")

    with listening(cluster, thread, last_id="-") as events:
        lost = ("gap", {"reason": "expired"})
        assert without_ids(until_done(events)) == [
            began(run),
            lost,
            ("values", {"n": 2}),
            done(run),
        ]
    with listening(cluster, thread, last_id="99999999-1") as events:
        run = start(cluster, thread)
        assert without_ids(until_done(events))[:2] == [
            ("gap", {"reason": "unknown_id"}),
            began(run),
        ]


def test_lifecycle_tells_of_an_answer_given_elsewhere_and_state_update_of_an_edit(cluster):
    thread = cluster.new_thread()
    (question,) = cluster.sdk.runs.wait(thread, "asker", input={"n": 1})["__interrupt__"]
    with listening(cluster, thread, "stream_modes=lifecycle,state_update") as events:
        run = cluster.sdk.runs.create(thread, "asker", command={"resume": 5})["run_id"]
        first, answered, state, last = without_ids(until_done(events))
        cluster.sdk.threads.update_state(thread, {"n": 100})
        name, edited, _ = next(events)

    assert (first, last) == (began(run), done(run))
    assert answered == ("interrupts", {"run_id": run, "answered": [question["id"]]})
    assert (state[0], state[1]["state"]["values"]) == ("state_update", {"n": 7})
    assert (name, edited["state"]["values"]) == ("state_update", {"n": 100})


def test_sdk_joins_the_run_in_progress_from_its_start(cluster, tmp_path):
    thread, gate = cluster.new_thread(), tmp_path / "gate"
    order = {"input": {"count": 4, "gate": str(gate)}, "stream_mode": "custom"}
    run = cluster.sdk.runs.create(thread, "counter", **order)["run_id"]
    wait_for(lambda: cluster.redis().exists(f"interlock:events:{run}"))

    numbers = []
    for part in cluster.sdk.threads.join_stream(thread):
        gate.touch()
        numbers += [part.data["number"]] if part.event == "custom" else []
        if (part.event, part.data) == done(run):
            break
    assert numbers == [0, 1, 2, 3]


def test_run_that_redis_never_announced_is_still_heard_of(cluster):
    thread = cluster.new_thread()
    cluster.sdk.runs.wait(thread, "doubler", input={"n": 1})
    with listening(cluster, thread, "stream_mode=lifecycle", last_id="-") as events:
        until_done(events)
        (copy,) = cluster.sql(UNANNOUNCED_RUN, thread)

        assert without_ids(until_done(events)) == [began(copy.run_id), done(copy.run_id)]


UNANNOUNCED_RUN = """
WITH copy AS (
    INSERT INTO consistency_run (run_id, thread_id, client_id, graph_id, status, multitask_strategy,
        metadata, searchable_metadata, work_order, is_edit, priority, due_at, attempt, fence,
        finished_at)
    SELECT gen_random_uuid(), run.thread_id, run.client_id, run.graph_id, 'success', 'enqueue',
        run.metadata, '{}', work_order, false, 0, now(), 1, nextval('consistency_fence'), now()
    FROM consistency_run AS run JOIN consistency_thread AS thread ON thread.last_run = run.id
    WHERE thread.thread_id = %s RETURNING *
)
UPDATE consistency_thread SET last_run = copy.id FROM copy
WHERE consistency_thread.id = copy.thread_id RETURNING copy.run_id::text
"""


def test_wrong_requests_are_refused_before_any_stream_byte(cluster, tmp_path):
    thread, gate = cluster.new_thread(), tmp_path / "gate"
    with pytest.raises(NotFoundError):
        next(cluster.sdk.threads.join_stream("missing"))
    with pytest.raises(UnprocessableEntityError, match="'values' is not one of"):
        next(cluster.sdk.threads.join_stream(thread, stream_mode="values"))
    with pytest.raises(UnprocessableEntityError, match="Last-Event-ID"):
        next(cluster.sdk.threads.join_stream(thread, last_event_id="yesterday"))

    cluster.sdk.runs.create(thread, "counter", input={"count": 2, "gate": str(gate)})
    body = {"assistant_id": "counter", "input": {"count": 1}, "multitask_strategy": "reject"}
    busy = cluster.http.post(f"/threads/{thread}/runs/stream", json=body)
    gate.touch()
    assert (busy.status_code, busy.headers["content-type"]) == (409, "application/json")


def test_revoking_a_key_ends_its_streams_and_waits_but_not_the_run(cluster, tmp_path):
    thread, gate, key = cluster.new_thread(), tmp_path / "gate", cluster.new_key("default")
    run = cluster.sdk.runs.create(thread, "counter", input={"count": 2, "gate": str(gate)})
    path = f"/threads/{thread}/runs/{run['run_id']}"
    with (
        httpx.Client(base_url=cluster.url, headers={"x-api-key": key}, timeout=30) as doomed,
        doomed.stream("GET", f"{path}/stream?cancel_on_disconnect=true") as stream,
        doomed.stream("GET", f"{path}/join") as wait,
        listening(cluster, thread, key=key) as whole_thread,
        listening(cluster, thread) as bystander,
    ):
        cluster.command("keys", "revoke", key[:12])

        for events in (events_in(stream), whole_thread):
            name, error, _ = list(events)[-1]
            assert (name, error["error"]) == ("error", "KeyRevoked")
        assert json.loads(wait.read())["__error__"]["error"] == "KeyRevoked"
        gate.touch()
        assert without_ids(until_done(bystander))[-1] == done(run["run_id"])


def test_deleting_a_thread_ends_its_streams(cluster, tmp_path):
    thread, never = cluster.new_thread(), str(tmp_path / "never")
    run = cluster.sdk.runs.create(thread, "counter", input={"count": 2, "gate": never})["run_id"]
    with (
        listening(cluster, thread) as with_events,
        listening(cluster, thread, "stream_mode=lifecycle") as lifecycle,
    ):
        assert next(with_events)[:2] == next(lifecycle)[:2] == began(run)
        cluster.sdk.threads.delete(thread)

        deleted = ("error", {"error": "NotFound", "message": "The thread was deleted."})
        assert without_ids(with_events)[-1] == without_ids(lifecycle)[-1] == deleted


def test_deleted_run_is_not_replayed(cluster):
    thread = cluster.new_thread()
    first, second = start(cluster, thread), start(cluster, thread)
    cluster.sdk.runs.join(thread, second)
    cluster.sdk.runs.delete(thread, first)

    with listening(cluster, thread, "stream_mode=lifecycle", last_id="-") as events:
        assert without_ids(until_done(events)) == [began(second), done(second)]


@pytest.mark.soak
def test_run_arrives_after_two_idle_minutes(cluster):
    thread = cluster.new_thread()
    delayed = start(cluster, thread, after_seconds=120)

    first = next(cluster.sdk.threads.join_stream(thread))

    assert (first.event, first.data) == began(delayed)


def test_state_that_the_graph_refuses_is_streamed_and_shown_to_operators(cluster):
    thread = cluster.new_thread()
    with listening(cluster, thread, "stream_mode=state_update") as events:
        cluster.sdk.runs.create(thread, "spoiler", input={"total": 1})
        name, data, _ = next(events)

    assert name == "state_update"
    assert (data["state"]["values"], data["state"]["next"]) == ({"total": "x"}, ["pay"])
    ((key,),) = cluster.sql("SELECT id FROM consistency_thread WHERE thread_id = %s", thread)
    page = Operator(cluster).read(f"/admin/consistency/thread/{key}/change/")
    assert "shown as it is stored. total: Input should be a valid integer" in page
    assert 'total changed by guess "x"' in page
