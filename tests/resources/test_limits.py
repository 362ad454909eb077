import asyncio
import uuid

import pytest
from langgraph_sdk.errors import PermissionDeniedError, RateLimitError, UnprocessableEntityError

from consistency.base.connections import postgres
from portal.submission import limits
from tests.resources.users import User
from tests.support.waiting import wait_for
from tests.versions.deploys import Thread, graph_of, state

APP = "https://app.example.com"


@pytest.fixture(scope="module")
def strict_url(cluster):
    limits = {
        "INTERLOCK_BODY_MB": "1",
        "INTERLOCK_REQUESTS_PER_SECOND": "5",
        "INTERLOCK_QUEUED_RUNS": "3",
        "INTERLOCK_CORS_ORIGINS": "http://localhost:3000, https://App.example.com:443/",
    }
    return cluster.start_web(env=limits).url


@pytest.fixture
def limited(cluster, strict_url):
    return User(cluster, str(uuid.uuid4()), url=strict_url)


def test_key_that_sends_too_fast_waits_and_others_do_not(limited, cluster, strict_url):
    responses = (limited.raw.get("/assistants/echo") for _ in range(500))
    sent, refused = next((n, each) for n, each in enumerate(responses) if each.is_error)

    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert sent >= 24
    assert User(cluster, limited.name, url=strict_url).assistants.count()
    wait_for(lambda: limited.raw.get("/assistants/echo").is_success, 10, "the key is let in again")


def test_full_queue_takes_answers_but_no_new_runs(limited):
    thread = limited.new_thread()
    limited.run("governed", thread)
    later = {"input": {}, "after_seconds": 3600, "if_not_exists": "create"}
    waiting = [limited.runs.create("other", "echo", **later) for _ in range(3)]

    with pytest.raises(RateLimitError, match="3 runs waiting"):
        limited.runs.create("other", "echo", **later)
    assert limited.run("governed", thread, input=None, command={"resume": "yes"})["text"] == "yes"
    limited.runs.cancel("other", waiting[0]["run_id"])
    body = {"assistant_id": "echo", **later}
    wait_for(lambda: limited.raw.post("/threads/other/runs", json=body).is_success, 10, "room")


async def test_requests_that_meet_a_full_queue_together_count_it_once(
    database, settings, monkeypatch
):
    thread = Thread(graph_of(state(n=int), {"idle": lambda _: None}))
    client, settings.INTERLOCK_QUEUED_RUNS = thread.row.client_id, 1
    await limits.admit_run(client)
    await thread.send({"n": 1})
    counts, fetch_one = [], postgres.fetch_one

    async def counting(statement, **params):
        counts.append(statement)
        return await fetch_one(statement, **params)

    monkeypatch.setattr(postgres, "fetch_one", counting)
    requests = [limits.admit_run(client) for _ in range(20)]
    refusals = await asyncio.gather(*requests, return_exceptions=True)

    assert {type(each) for each in refusals} == {limits.TooManyRequests}
    assert counts == [limits.PENDING]


def test_large_or_deep_body_is_refused(limited):
    item = b'{"namespace": ["a"], "key": "k", "value": {"v": %s}}'
    large, deep = b'"%s"' % (b"x" * 2**20), b"[" * 100 + b"]" * 100

    assert limited.raw.put("/store/items", content=item % large).status_code == 413
    assert limited.raw.put("/store/items", content=item % deep).status_code == 422
    assert limited.raw.put("/store/items", content=item % deep[2:-2]).status_code == 204
    assert limited.store.search_items([])["items"]


def test_only_listed_origins_may_call_from_a_browser(limited, me):
    def preflight(user, origin):
        asks = {"Origin": origin, "x-api-key": "", "Access-Control-Request-Headers": "x-api-key"}
        return user.raw.options("/threads", headers=asks).headers

    allowed = preflight(limited, APP)
    assert allowed["Access-Control-Allow-Origin"] == APP
    assert allowed["Access-Control-Allow-Headers"] == "x-api-key"
    assert "Access-Control-Allow-Origin" not in preflight(limited, f"{APP}.example.org")
    assert "Access-Control-Allow-Origin" not in preflight(me, APP)
    refused = limited.raw.get("/threads/none", headers={"Origin": APP})
    assert "Content-Location" in refused.headers["Access-Control-Expose-Headers"]


def test_unknown_query_parameter_is_refused_unless_empty(me):
    assert me.assistants.get("echo", params={"version": ""})["version"] == 1
    with pytest.raises(UnprocessableEntityError, match="'version'"):
        me.assistants.get("echo", params={"version": "2"})


def test_reading_key_can_search_and_change_nothing(me):
    reader = me.with_scopes("read")

    assert reader.assistants.search() and reader.assistants.get_versions("echo")
    assert reader.store.list_namespaces() == {"namespaces": []}
    with pytest.raises(PermissionDeniedError):
        reader.store.put_item(["a"], "k", {})
    with pytest.raises(PermissionDeniedError):
        reader.assistants.create("echo")
