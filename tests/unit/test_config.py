import json

import httpx
import pytest

from portal.graphs.config import ConfigError, read_config
from portal.graphs.options import GraphOptions, Retry

GRAPHS = {"graphs": {"main": "./graph.py:graph"}}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "langgraph.json"
        if isinstance(content, dict):
            content = json.dumps(GRAPHS | content).encode()
        path.write_bytes(content)
        return read_config(path)

    return read


def options(**given):
    return {"interlock": {"graphs": {"main": given}}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"auth": {"path": "./auth.py:auth"}}, "auth.path: Interlock does not implement"),
        ({"encryption": {"path": "./e.py:e"}}, "encryption.path: Interlock does not"),
        ({"http": {"disable_store": True}}, "http.disable_store: Interlock does not"),
        ({"http": {"cors": {"allow_origins": ["x"]}}}, "http.cors.allow_origins: Interlock"),
        ({"checkpointer": {"ttl": {"default_ttl": 0}}}, "checkpointer.ttl.default_ttl: Inter"),
        ({"checkpointer": {"backend": "custom"}}, "checkpointer.backend: Interlock"),
        ({"store": {"index": {"dims": 3}}}, "store.index: semantic search is not supported"),
        ({"store": {"ttl": {"default_ttl": 0}}}, "store.ttl.default_ttl: Input should be greater"),
        ({"webhooks": {"url": {"require_https": True}}}, "webhooks.url.require_https"),
        ({"auht": {}}, 'unknown key "auht". Did you mean "auth"?'),
        ({"graphs": {}}, "graphs: Dictionary should have at least 1 item"),
        ({"graphs": {"main": "./graph.py"}}, 'graphs.main.path: "./graph.py" should look like'),
        ({"graphs": {"main": "./graph.ts:graph"}}, "is JavaScript"),
        ({"graphs": {"main": {"pth": "a:b"}}}, 'graphs.main: unknown key "pth". Did you mean'),
        ({"graphs": {"": "a:b"}}, "name must be printable and not empty"),
        ({"env": {"PORT": 1}}, 'env: the value of "PORT" must be a string'),
        ({"interlock": {"graphs": {"mian": {}}}}, 'no graph "mian". Did you mean "main"?'),
        (options(timout=1), 'interlock.graphs.main: unknown key "timout". Did you mean "timeout"'),
        (options(timeout=0), "main.timeout: Input should be greater than 0"),
        (options(concurrency=True), "main.concurrency: Input should be a valid integer"),
        (options(retry={"attempts": 0}), "main.retry.attempts: Input should be greater"),
        (b'{"graphs": {"a": "a:b", "a": "c:d"}}', 'the key "a" appears twice'),
        (b'{\n"graphs": }', "line 2 column 11"),
        (b"[]", "expected a JSON object"),
        (b"{}", "graphs: Field required"),
    ],
)
def test_a_bad_or_unsafe_config_is_refused_by_name(read, content, message):
    with pytest.raises(ConfigError) as raised:
        read(content)
    assert message in str(raised.value)


def test_a_missing_config_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="cannot be read"):
        read_config(tmp_path / "absent.json")


def test_build_keys_and_settings_that_ask_for_nothing_are_accepted(read, caplog):
    harmless = {"auth": None, "http": {"disable_ui": False}, "checkpointer": {"backend": "default"}}
    config = read({"$schema": "x", "python_version": "3.12", "dockerfile_lines": ["x"], **harmless})
    assert list(config.graphs) == ["main"]
    assert caplog.text == ""


def test_a_missing_feature_is_a_warning(read, caplog):
    read({"ui": {"main": "./ui.tsx"}})
    assert "ui is not implemented" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(read, encoding):
    text = '{"graphs":\r\n{"main": {"path": ".\\\\app\\\\g.py:graph", "description": "café"}}}'
    entry = read(text.encode(encoding)).graphs["main"]
    assert (entry.source, entry.attribute, entry.description) == ("./app/g.py", "graph", "café")


def test_options_have_the_documented_defaults(read):
    expected = {
        "queue": "default",
        "concurrency": None,
        "timeout": 3600,
        "retry": None,
        "ignore_keys": [],
        "secret_fields": [],
    }
    defaults = GraphOptions().model_dump()
    assert set(defaults.pop("retention").values()) == {None}
    assert defaults == expected
    retry = read(options(retry={})).interlock.graphs["main"].retry
    assert retry.attempts == 3
    assert retry.covers(ConnectionResetError())
    assert retry.covers(httpx.ReadTimeout("slow"))
    assert not retry.covers(ValueError())


def test_retry_delay_doubles_up_to_its_limit():
    retry = Retry(backoff=2, max_backoff=10)
    assert [retry.delay(failures) for failures in (1, 2, 3, 4, 5000)] == [2, 4, 8, 10, 10]
