"""Interlock as a stranger gets it: from a wheel, in a clean environment outside the checkout."""

import json
import subprocess
import sys

import httpx
import pytest

from tests.acceptance.test_up import REPOSITORY, Up

OWN_GRAPH = """
from typing import TypedDict
from langgraph.graph import StateGraph
from agents import Runner
from agents.words import GREETING

class State(TypedDict, total=False):
    said: str

graph = StateGraph(State).add_node("greet", lambda _: {"said": GREETING}).set_entry_point("greet")
"""


def uv(*arguments):
    command = [sys.executable, "-m", "uv", "--quiet", *arguments]
    subprocess.run(command, cwd=REPOSITORY, check=True, stdout=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    uv("build", "--wheel", "--out-dir", folder)
    uv("export", "--frozen", "--no-dev", "--no-hashes", "--no-emit-project", "-o", folder / "pins")
    uv("venv", "--python", sys.executable, folder / "venv")
    options = ["--python", folder / "venv", "--compile-bytecode", "--constraint", folder / "pins"]
    uv("pip", "install", *options, "openai-agents", *folder.glob("*.whl"))
    return folder / "venv" / "bin"


@pytest.mark.soak
def test_wheel_serves_the_bundled_agents_beside_openai_agents(programs, tmp_path):
    subprocess.run(
        [programs / "python", "-c", "from agents import Runner"], cwd=tmp_path, check=True
    )
    with Up(tmp_path, "--demo", command=[programs / "interlock", "up"]) as up:
        up.ready()
        assert up.get(f"/threads/{up.demo_thread()}").json()["status"] == "interrupted"
        with httpx.Client(base_url=up.details["url"], follow_redirects=True) as browser:
            browser.get("/admin/login/")
            login = up.details["admin"] | {"csrfmiddlewaretoken": browser.cookies["csrftoken"]}
            browser.post("/admin/login/", data=login)
            assert "book_hotel" in browser.get("/admin/inbox/").text
            assert browser.get("/static/portal/admin.css").is_success


@pytest.mark.soak
def test_wheel_serves_a_project_with_its_own_agents_folder(programs, tmp_path):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents" / "words.py").write_text("GREETING = 'hello'")
    (tmp_path / "agents" / "graph.py").write_text(OWN_GRAPH)
    config = {"dependencies": ["."], "graphs": {"own": "./agents/graph.py:graph"}}
    (tmp_path / "langgraph.json").write_text(json.dumps(config))
    with Up(tmp_path, command=[programs / "interlock", "up"]) as up:
        assert up.ready().try_the_printed_request() == {"said": "hello"}
