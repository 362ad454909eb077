"""Seeded requests made from the OpenAPI document, valid and not. None may get a 5xx."""

import copy
import random
import uuid

import hypothesis
import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.resources.users import User

# A generated webhook could name any host, so none may be accepted.
SWITCH_OFF_WEBHOOKS = """
INSERT INTO portal_destination (name, channel, is_active, secret, client_id)
SELECT name, 'runs', false, '', id FROM consistency_client WHERE name = %s
"""
# Values that fit many schemas and few databases, which generation alone seldom finds.
AWKWARD = ["\0", "a\0.b", "", "%_\\", "é" * 9000, 2**31, 2**63, -1, 1e308, {"\0": "\0"}, ["\0"]]


def things_of(user):
    """Real ids, without which nearly every request would stop at a 404."""
    thread = user.new_thread()
    assistant = user.assistants.create("nested")["assistant_id"]
    run = user.runs.create(thread, assistant, input={"n": 1})["run_id"]
    user.runs.join(thread, run)
    return {
        "thread_id": thread,
        "run_id": run,
        "assistant_id": assistant,
        "graph_id": "nested",
        "namespace": "inner",
        "checkpoint_id": user.threads.get_state(thread)["checkpoint_id"],
        "cron_id": user.crons.create(assistant, schedule="0 0 1 1 *", input={"n": 1})["cron_id"],
    }


def use_real_ids(case, things):
    case.path_parameters = {name: things[name] for name in case.path_parameters or ()}
    for body in case.body if isinstance(case.body, list) else [case.body]:
        for name, value in {"schedule": "0 0 1 1 *", **things}.items():
            if isinstance(body, dict) and name in body and isinstance(body[name], str):
                body[name] = value


def make_awkward(fields, chance):
    if fields and isinstance(fields, dict | list):
        key = chance.choice(list(fields) if isinstance(fields, dict) else range(len(fields)))
        if fields[key] and isinstance(fields[key], dict | list) and chance.random() < 0.5:
            make_awkward(fields[key], chance)
        else:
            fields[key] = copy.deepcopy(chance.choice(AWKWARD))


def statuses_from(cluster, operation, examples):
    user = User(cluster, str(uuid.uuid4()))
    cluster.sql(SWITCH_OFF_WEBHOOKS, user.name)
    things, statuses, chance = things_of(user), {}, random.Random(operation.label)

    @hypothesis.settings(
        max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @hypothesis.given(
        st.one_of(operation.as_strategy(generation_mode=mode) for mode in GenerationMode)
    )
    def send(case):
        if not statuses or chance.random() < 0.8:
            use_real_ids(case, things)
        if statuses and chance.random() < 0.4:
            make_awkward(case.body if isinstance(case.body, dict | list) else case.query, chance)
        request = case.as_transport_kwargs(cluster.url, headers={"x-api-key": user.key})
        # Streams and waits need not end, so their bodies are not read.
        with requests.request(**request, stream=True, timeout=60, allow_redirects=False) as reply:
            statuses[reply.status_code] = f"{reply.request.path_url} {reply.request.body!r}"

    try:
        send()
    finally:
        for cron in user.crons.search(limit=1000):
            user.crons.delete(cron["cron_id"])
        user.runs.cancel_many(status="all")
    return statuses


@pytest.mark.parametrize(
    "examples", [5, pytest.param(200, marks=[pytest.mark.soak, pytest.mark.timeout(3600)])]
)
def test_no_generated_request_gets_a_server_error(cluster, examples):
    logged = cluster.log.stat().st_size
    schema = schemathesis.openapi.from_dict(cluster.http.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]

    found = {each.label: statuses_from(cluster, each, examples) for each in operations}

    errors = [
        f"{label}: {status} for {request[:1000]}"
        for label, statuses in found.items()
        for status, request in statuses.items()
        if status >= 500
    ]
    assert not errors, "\n".join(errors)
    assert b"Traceback" not in cluster.log.read_bytes()[logged:]
    assert sum(min(statuses) < 300 for statuses in found.values()) > len(found) / 2
    assert not cluster.sql("SELECT 1 FROM consistency_run WHERE has_webhook")
