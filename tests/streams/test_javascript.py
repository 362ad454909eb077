"""The JavaScript SDK, which `scripts/setup test` installs."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

from tests.streams.test_modes import QUESTION
from tests.support.proxy import Proxy

CLIENT = Path(__file__).parent / "js" / "client.js"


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
