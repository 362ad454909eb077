import asyncio
import uuid

import pytest
from langgraph_sdk import get_sync_client
from langgraph_sdk.errors import NotFoundError, UnprocessableEntityError


@pytest.fixture
def headers():
    return {"Idempotency-Key": str(uuid.uuid4())}


async def test_twenty_at_once_create_one_thread_and_one_run(basics, headers):
    clients = [basics.async_sdk(n % 2) for n in range(2)] * 10
    threads = await asyncio.gather(*(each.threads.create(headers=headers) for each in clients))
    (thread,) = {each["thread_id"] for each in threads}

    options = {"input": {"item": 1}, "headers": {"Idempotency-Key": str(uuid.uuid4())}}
    runs = await asyncio.gather(
        *(each.runs.create(thread, "appender", **options) for each in clients)
    )

    (run_id,) = {run["run_id"] for run in runs}
    assert basics.sdk.runs.join(thread, run_id)["items"] == [1]
    assert len(basics.sdk.runs.list(thread)) == 1


def test_repeated_wait_returns_the_original_result_after_redis_is_emptied(basics, headers):
    runs, thread = basics.sdk.runs, basics.new_thread()
    original = runs.wait(thread, "appender", input={"item": 1}, headers=headers)
    runs.wait(thread, "appender", input={"item": 2})
    for key in basics.redis().scan_iter("interlock:events:*"):
        basics.redis().delete(key)

    assert runs.wait(thread, "appender", input={"item": 1}, headers=headers) == original
    assert basics.sdk.threads.get_state(thread)["values"]["items"] == [1, 2]


def test_changed_body_or_thread_is_refused(basics, headers):
    runs, thread = basics.sdk.runs, basics.new_thread()
    first = runs.create(thread, "appender", input={"item": {"a": 1, "b": 2}}, headers=headers)

    reordered = runs.create(thread, "appender", input={"item": {"b": 2, "a": 1}}, headers=headers)
    assert reordered["run_id"] == first["run_id"]
    with pytest.raises(UnprocessableEntityError, match="different request"):
        runs.create(thread, "appender", input={"item": 2}, headers=headers)
    with pytest.raises(UnprocessableEntityError):
        runs.create(
            basics.new_thread(), "appender", input={"item": {"a": 1, "b": 2}}, headers=headers
        )


def test_refused_request_does_not_use_up_its_key(basics, headers):
    thread = str(uuid.uuid4())
    with pytest.raises(NotFoundError):
        basics.sdk.runs.create(thread, "builder", input={"n": 1}, headers=headers)
    basics.sdk.threads.create(thread_id=thread)

    assert basics.sdk.runs.wait(thread, "builder", input={"n": 1}, headers=headers) == {"n": 2}


def test_clients_do_not_share_keys(basics, headers):
    other = get_sync_client(url=basics.url, api_key=basics.new_key("another"))

    ours, theirs = (each.threads.create(headers=headers) for each in (basics.sdk, other))

    assert ours["thread_id"] != theirs["thread_id"]
