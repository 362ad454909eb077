"""The JavaScript SDK, which `scripts/setup test` installs."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from portal.api.server import GRACE
from tests.streams.test_modes import QUESTION
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for

CLIENT = Path(__file__).parent / "js" / "client.js"
RUNNING = "SELECT 1 FROM consistency_run WHERE status = 'running' AND id > %s"


@contextlib.contextmanager
def javascript(cluster, scenario, *arguments, url=None):
    command = ["node", CLIENT, scenario, cluster.new_thread(), json.dumps(arguments)]
    env = os.environ | {"API_URL": url or cluster.url, "API_KEY": cluster.api_key}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as node:
        try:
            yield map(json.loads, node.stdout)
            assert node.wait(30) == 0
        finally:
            node.kill()


def test_it_streams_an_agents_tokens(cluster):
    options = {"input": QUESTION, "streamMode": "messages-tuple"}
    with javascript(cluster, "stream", "agent", options) as parts:
        tokens = [part["data"][0]["content"] for part in parts if part["event"] == "messages"]

    assert [token for token in tokens if token] == ["42", "It", " is ", "42"]


def test_it_answers_a_question_and_its_thread_watcher_hears_of_that(cluster):
    with javascript(cluster, "answer") as parts:
        *earlier, result, end, answered = parts

    (question,) = next(each["data"]["__interrupt__"] for each in earlier if "more?" in str(each))
    assert (result["data"], end["data"]["status"]) == ({"n": 7}, "success")
    assert answered["data"] == {"run_id": end["data"]["run_id"], "answered": [question["id"]]}


def test_it_rejoins_a_run_after_an_event(cluster):
    with javascript(cluster, "rejoin") as parts:
        result, end = parts

    assert (result["data"], end["event"]) == ({"n": 2}, "end")


def test_what_it_sends_by_default_is_accepted(cluster):
    with javascript(cluster, "tour") as results:
        assert list(results) == [{"n": 2}, "end", {"n": 2}, {"n": 5}, {"n": 1}]


def test_it_reconnects_by_itself_and_misses_nothing(cluster, tmp_path):
    gate, heard = tmp_path / "gate", []
    options = {"input": {"count": 200, "gate": str(gate)}, "streamMode": "custom"}
    with (
        Proxy(cluster.url) as proxy,
        javascript(cluster, "stream", "counter", options, url=proxy.url) as parts,
    ):
        for part in parts:
            heard.append(part["data"].get("number", part["event"]))
            if heard[-1] == 99:
                proxy.cut()
                gate.touch()

    assert heard == ["metadata", *range(200), "end"]


def test_its_wait_outlasts_the_stop_of_its_web_process(cluster, tmp_path):
    web, gate = cluster.start_web(), tmp_path / "gate"
    ((latest,),) = cluster.sql("SELECT coalesce(max(id), 0) FROM consistency_run")
    given = {"count": 2, "gate": str(gate)}
    with javascript(cluster, "wait", "counter", {"input": given}, url=web.url) as results:
        wait_for(lambda: cluster.sql(RUNNING, latest), 60)
        web.terminate()
        try:
            with pytest.raises(subprocess.TimeoutExpired):
                web.wait(GRACE + 1)
        finally:
            gate.touch()

        assert list(results) == [given]
    web.wait(GRACE + 2)
    cluster.webs.remove(web)


@pytest.mark.soak
@pytest.mark.parametrize(("path", "seconds"), [("stream", "600"), ("join", "0.5")])
def test_stop_is_not_held_up_by_a_stream_or_for_longer_than_the_drain(cluster, path, seconds):
    web, thread = cluster.start_web(env={"INTERLOCK_DRAIN_SECONDS": seconds}), cluster.new_thread()
    run = cluster.sdk.runs.create(thread, "doubler", input={"n": 1}, after_seconds=3600)["run_id"]

    with cluster.http.stream("GET", f"{web.url}/threads/{thread}/runs/{run}/{path}"):
        web.terminate()
        web.wait(GRACE + 5)

    cluster.webs.remove(web)
    cluster.sdk.runs.cancel(thread, run)
