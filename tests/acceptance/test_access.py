import re
import uuid

import httpx
import pytest

OPEN = {"/ok", "/info", "/ready"}


@pytest.fixture(scope="module")
def routes(basics):
    """Every route, read from the OpenAPI document so that a new one is tested too."""
    paths = basics.http.get("/openapi.json").json()["paths"]
    assert len(paths) > 15
    return [(method.upper(), path) for path, methods in paths.items() for method in methods]


@pytest.fixture(scope="module")
def stranger(basics):
    key = basics.new_key("stranger", "read", "run", "answer", "steer")
    return httpx.Client(base_url=basics.url, headers={"x-api-key": key})


def body_for(path):
    if path.endswith(("/runs", "/runs/wait", "/runs/stream")):
        return {"assistant_id": "builder", "input": {"n": 1}}
    if path.endswith("/crons"):
        return {"assistant_id": "builder", "schedule": "@yearly"}
    return {"checkpoint": {}} if path.endswith("/checkpoint") else {}


@pytest.mark.parametrize("headers", [{}, {"x-api-key": ""}, {"x-api-key": "ilk_wrong"}])
def test_only_the_open_routes_answer_without_a_key(basics, routes, headers):
    threads_before = basics.sql("SELECT count(*) FROM consistency_thread")
    others = [("GET", "/openapi.json"), ("GET", "/docs"), ("DELETE", "/not/a/route")]

    with httpx.Client(base_url=basics.url, headers=headers) as anyone:
        for method, path in routes + others:
            url = re.sub(r"{\w+}", str(uuid.uuid4()), path)
            status = anyone.request(method, url, json=body_for(path)).status_code
            assert status == (200 if path in OPEN else 401), (method, path)

    assert basics.sql("SELECT count(*) FROM consistency_thread") == threads_before


def test_client_cannot_reach_anothers_thread_by_any_route(basics, routes, stranger):
    thread = basics.new_thread()
    run = basics.sdk.runs.create(thread, "builder", input={"n": 1})
    basics.sdk.runs.join(thread, run["run_id"])
    ids = {**run, **basics.sdk.threads.get_state(thread)["checkpoint"]}

    for method, path in routes:
        if "{thread_id}" in path:
            response = stranger.request(method, path.format(**ids), json=body_for(path))
            assert response.status_code == 404, (method, path)

    # The same id is free for the stranger, and names a thread of its own.
    assert stranger.post("/threads", json={"thread_id": thread}).json()["values"] is None
    assert stranger.get(f"/threads/{thread}/runs/{run['run_id']}").status_code == 404


def test_key_is_stored_hashed_has_only_its_scopes_and_dies_when_revoked(basics):
    key = basics.new_key("default", "read")
    thread = basics.new_thread()
    reader = httpx.Client(base_url=basics.url, headers={"x-api-key": key})

    assert key not in str(basics.sql("SELECT * FROM portal_apikey"))
    assert reader.post(f"/threads/{thread}/history").status_code == 200
    assert reader.post("/threads").status_code == 403
    basics.command("keys", "revoke", key[:12])
    assert reader.get(f"/threads/{thread}").status_code == 401
    assert key not in basics.log.read_text()


def test_new_key_can_neither_answer_nor_steer(basics):
    plain = httpx.Client(base_url=basics.url, headers={"x-api-key": basics.new_key("default")})
    thread = basics.new_thread()
    path, graph = f"/threads/{thread}/runs/wait", {"assistant_id": "functional_question"}
    assert "__interrupt__" in plain.post(path, json={**graph, "input": 1}).json()

    for command, scope in [({"resume": True}, "answer"), ({"update": {"n": 1}}, "steer")]:
        response = plain.post(path, json={**graph, "command": command})
        assert (response.status_code, f"`{scope}`" in response.text) == (403, True)
    assert plain.post(f"/threads/{thread}/state", json={"values": {}}).status_code == 403
    assert basics.sdk.threads.get(thread)["status"] == "interrupted"


def test_docs_page_needs_no_other_host(basics):
    page = basics.http.get("/docs")

    assert page.status_code == 200
    assert not re.search(r"(src|href)=\"https?://", page.text)
