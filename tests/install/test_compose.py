"""The Compose file's own commands, as plain processes on loopback, with production settings."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sysconfig
from pathlib import Path

import httpx
import pytest
import yaml
from langgraph_sdk import get_sync_client

from portal.stack.ports import free_port
from portal.stack.postgres import PrivatePostgres
from tests.support.manual import code_in
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]
PUBLIC = {"Host": "agents.example.com"}
THROUGH_PROXY = PUBLIC | {"X-Forwarded-Proto": "https", "Origin": "https://agents.example.com"}
GRAPH = """
from typing import TypedDict
from langgraph.graph import StateGraph
from langgraph.types import interrupt

graph = StateGraph(TypedDict("State", {"said": object, "note": str}))
graph.add_node("ask", lambda _: {"said": interrupt("Go on?")}).set_entry_point("ask")
"""
# The names that the manual's requests use.
GRAPHS = dict.fromkeys(["agent", "booking", "report"], "./graph.py:graph")


class Compose(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        names = ("POSTGRES_PASSWORD", "REDIS_PASSWORD", "INTERLOCK_SECRET_KEY")
        self.dotenv = {name: secrets.token_hex(32) for name in names} | {"GRAPHS": str(folder)}
        self.dotenv["INTERLOCK_PUBLIC_URL"] = "https://agents.example.com"
        self.folder, self.ports = folder, {port: free_port() for port in ("5432", "6379", "8000")}
        text = (ROOT / "docker-compose.yml").read_text()
        text = re.sub(r"\b(5432|6379|8000)\b", lambda port: str(self.ports[port[0]]), text)
        text = re.sub(r"(?<=@)(postgres|redis)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(r"\$\{(?:INTERLOCK_CONFIG|FORWARDED_ALLOW_IPS):-([^}]*)\}", r"\1", text)
        # Only the form that refuses a missing value is filled in, so no secret has a default.
        text = re.sub(r"\$\{(\w+):\?[^}]*\}", lambda name: self.dotenv[name[1]], text)
        assert "${" not in text
        self.services = yaml.safe_load(text)["services"]

    def options(self, service, **more):
        path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
        env = {"PATH": path, **self.dotenv, **self.services[service]["environment"], **more}
        return {"env": env, "cwd": self.folder}

    def run(self, service, command, **env):
        return subprocess.run(
            command, capture_output=True, text=True, **self.options(service, **env)
        )

    def is_healthy(self, service):
        return not self.run(service, self.services[service]["healthcheck"]["test"][1:]).returncode

    def start(self, service, *more):
        process = subprocess.Popen(
            [*self.services[service]["command"], *more], **self.options(service)
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    with Compose(tmp_path_factory.mktemp("compose")) as compose:
        (compose.folder / "graph.py").write_text(GRAPH)
        (compose.folder / "langgraph.json").write_text(json.dumps({"graphs": GRAPHS}))
        password = compose.dotenv["POSTGRES_PASSWORD"]
        postgres = PrivatePostgres(compose.folder / "postgres", password, compose.ports["5432"])
        postgres.start()
        compose.callback(postgres.stop)
        compose.start("redis", "--bind", "127.0.0.1")
        assert compose.run("migrate", compose.services["migrate"]["command"]).returncode == 0
        assert not compose.is_healthy("worker")
        compose.web, compose.worker = compose.start("web"), compose.start("worker")
        for service in ("postgres", "redis", "web", "worker"):
            wait_for(
                lambda service=service: compose.is_healthy(service), 60, f"{service} is healthy"
            )
        compose.url = f"http://127.0.0.1:{compose.ports['8000']}"
        yield compose


def test_production_settings_pass_the_deploy_check_and_need_a_secret_key(compose):
    check = compose.run("web", ["interlock", "check", "--deploy", "--fail-level", "WARNING"])
    assert check.returncode == 0, check.stderr
    refused = compose.run("web", compose.services["web"]["command"], INTERLOCK_SECRET_KEY="secret")
    assert "Set INTERLOCK_SECRET_KEY" in refused.stderr


def test_mistyped_graphs_folder_is_an_error(compose, tmp_path):
    worker = compose.services["worker"]
    options = compose.options("worker") | {"cwd": tmp_path}

    done = subprocess.run(worker["command"], capture_output=True, text=True, timeout=30, **options)

    assert (done.returncode, "langgraph.json" in done.stderr) == (1, True)
    assert worker["volumes"][0]["bind"] == {"create_host_path": False}


def test_admin_needs_tls_and_locks_out_a_guesser(compose):
    create = ["interlock", "createsuperuser", "--noinput", "--username=ops", "--email="]
    compose.run("web", create, DJANGO_SUPERUSER_PASSWORD="right password").check_returncode()
    url = f"{compose.url}/admin/login/"
    assert httpx.get(url, headers=PUBLIC).headers["location"].startswith("https://")
    page = httpx.get(url, headers=THROUGH_PROXY)
    assert "Secure" in page.headers["set-cookie"]
    assert "default-src 'self'" in page.headers["content-security-policy"]
    token = page.cookies["csrftoken"]

    def log_in(password, address="192.0.2.1", name="ops", token=token):
        headers = THROUGH_PROXY | {"Cookie": f"csrftoken={token}", "X-Forwarded-For": address}
        form = {"username": name, "password": password, "csrfmiddlewaretoken": token}
        return httpx.post(url, data=form, headers=headers, timeout=30).status_code

    assert log_in("right password", token="") == 403
    assert [log_in("guess", name="ops" + " " * n) for n in range(5)] == [200] * 4 + [429]
    assert log_in("right password") == 429
    # The client sent the first address, and the proxy added the second.
    assert log_in("right password", address="192.0.2.2, 192.0.2.1") == 429
    assert log_in("right password", address="192.0.2.2") == 302
    compose.run("web", ["interlock", "axes_reset_username", "ops"]).check_returncode()
    assert log_in("right password") == 302


@pytest.fixture(scope="module")
def client(compose):
    create = ["interlock", "keys", "create", "shop", "--scopes", "read", "run", "answer", "steer"]
    return get_sync_client(url=compose.url, api_key=compose.run("web", create).stdout.strip())


def test_services_serve_the_requests_in_the_manual(client):
    def send(code):
        thread = client.threads.create()["thread_id"]
        delayed = client.runs.create(thread, "agent", input={}, after_seconds=3600)
        names = {"thread": thread, "run_id": delayed["run_id"], "request": {}, "order_id": "7"}
        exec(code, names | {"client": client})
        return thread

    answered = send(*code_in("docs/how-to/answer-questions.md"))
    assert client.threads.get(answered)["values"] == {"said": True}
    for page in ("schedule-runs", "control-runs", "expire-data", "use-the-store"):
        send(code_in(f"docs/how-to/{page}.md")[-1])
    for alternative in code_in("docs/how-to/control-runs.md")[0].splitlines():
        # A stream is not asked for until it is read.
        send(f"[*{alternative}]" if ".stream(" in alternative else alternative)


def test_streams_in_the_manual_show_the_question(client, capsys):
    for code in code_in("docs/how-to/stream-a-run.md"):
        thread = client.threads.create()["thread_id"]
        exec(code, {"client": client, "thread": thread, "request": {}})
        assert "Go on?" in capsys.readouterr().out


def test_thread_in_the_manual_is_edited_forked_copied_and_deleted(client):
    search, edit, fork, copy_and_delete = code_in("docs/how-to/manage-threads.md")
    thread = client.threads.create()["thread_id"]
    client.runs.wait(thread, "agent", input={})
    names = {"client": client, "thread": thread}

    exec(search + edit, names)
    assert client.threads.get(thread)["values"] == {"note": "Leave at the door"}
    exec(fork + copy_and_delete, names)

    history = client.threads.get_history(names["copy"]["thread_id"])
    assert "fork" in [step["metadata"]["source"] for step in history]
    assert client.threads.search(ids=[thread]) == []


def test_services_stop_on_sigterm(compose):
    for process in (compose.worker, compose.web):
        process.terminate()
        process.wait(40)
    assert compose.worker.returncode == 0
    assert not compose.is_healthy("worker")
