"""`interlock up`, from the outside."""

import json
import os
import pwd
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import psycopg
import pytest

from portal.stack import processes
from portal.stack.ports import free_port
from portal.stack.postgres import PrivatePostgres
from portal.stack.redis import PrivateRedis

# These take long and use none of the folder's clusters, so another process can have them.
pytestmark = pytest.mark.xdist_group("up")

REPOSITORY = Path(__file__).parents[2]
UP = [sys.executable, "-P", "-m", "portal", "up"]
GRAPH = """
import atexit, os
from typing import TypedDict
from langgraph.graph import StateGraph

print("A graph file may print", end="")
atexit.register(os.write, 1, b'{"graphs": "also as it ends"')

class State(TypedDict, total=False):
    said: str

graph = StateGraph(State).add_node("greet", lambda state: {"said": "hello"})
graph = graph.set_entry_point("greet").compile()
"""


class Up:
    """One `up`, run in `folder` with its data in `folder/data`."""

    def __init__(self, folder, *options, command=UP, port=None, env=None, **popen):
        self.folder, self.port = folder, port or free_port()
        self.up_json = folder / "data" / "up.json"
        self.log = folder / f"up-{len(list(folder.glob('up-*.log')))}.log"
        ours = ("INTERLOCK_", "DATABASE_URL", "REDIS_URL", "SANDBOX_URL", "MAKE")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        options = ["--port", str(self.port), *options]
        if command[0] == "make":
            options = [f"ARGS={' '.join(options)}"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *options],
                cwd=folder,
                env={**inherited, "INTERLOCK_DATA_DIR": str(folder / "data"), **(env or {})},
                stdout=log,
                stderr=log,
                start_new_session=True,
                **popen,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(40)
        processes.kill(working_in(self.folder))

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, condition):
        def done():
            assert self.process.poll() is None, self.output
            with suppress(httpx.TransportError, psutil.NoSuchProcess):
                return bool(condition())
            return False

        assert processes.wait_until(done, 90), self.output

    def ready(self):
        self.wait_for(lambda: "Interlock is ready" in self.output and self.up_json.exists())
        self.details = json.loads(self.up_json.read_text())
        return self

    def get(self, path):
        headers = {"x-api-key": self.details["api_key"]}
        return httpx.get(self.details["url"] + path, headers=headers, trust_env=False)

    def try_the_printed_request(self):
        request = re.search(r"curl .*?-d '.*?'", self.output, re.DOTALL).group()
        command = f"{request} --silent --fail-with-body --max-time 60 --noproxy 127.0.0.1"
        return json.loads(subprocess.check_output(command, shell=True))

    def demo_thread(self):
        return json.loads((self.folder / "data" / "demo.json").read_text())["thread_id"]

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def children(self, pattern):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):  # The showcase ends by itself.
                found += [child] if re.search(pattern, " ".join(child.cmdline())) else []
        return found

    def stop(self, number=signal.SIGTERM):
        family = self.family()
        os.killpg(self.process.pid, number)  # As a terminal does.
        exit_code = self.process.wait(40)
        assert not [p for p in family + working_in(self.folder) if processes.is_alive(p)]
        assert not self.up_json.exists()
        assert "Traceback" not in self.output
        return exit_code

    def refusal(self):
        assert self.process.wait(60) == 1, self.output
        assert "Traceback" not in self.output
        return self.output


def working_in(folder):
    return processes.find(lambda process: Path(process.cwd()).is_relative_to(folder.resolve()))


def beside(folder, *arguments):
    """Run another command on the same data folder."""
    env = {"INTERLOCK_DATA_DIR": str(folder / "data")}
    return subprocess.run([*UP[:-1], *arguments], env=env, capture_output=True, text=True)


def write_config(folder, source=GRAPH):
    (folder / "greeter.py").write_text(source)
    (folder / "mine.json").write_text(json.dumps({"graphs": {"greeter": "./greeter.py:graph"}}))


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    # As root, the account that runs Postgres cannot enter this folder.
    folder = tmp_path_factory.mktemp("demo")
    folder.chmod(0o700)
    (folder / "redis.py").write_text("raise SystemExit('The current folder shadowed a package')")
    with Up(folder, "--demo") as up:
        yield up.ready()


def test_login_is_printed_and_written_privately(demo):
    details = demo.details
    assert set(details) == {"url", "api_key", "admin", "database_url", "redis_url", "sandbox_url"}
    assert details["url"] == f"http://127.0.0.1:{demo.port}"
    for shown in (f"{details['url']}/admin/inbox/", details["api_key"], *details["admin"].values()):
        assert shown in demo.output
    for name in ("up.json", "secrets.json", "ports.json"):
        assert (demo.folder / "data" / name).stat().st_mode & 0o777 == 0o600
    assert demo.folder.stat().st_mode & 0o777 == 0o700


def test_no_secret_is_on_a_command_line(demo):
    secrets = json.loads((demo.folder / "data" / "secrets.json").read_text())
    del secrets["username"]
    visible = " ".join(word for child in demo.children("") for word in child.cmdline())
    assert not [secret for secret in secrets.values() if secret in visible]


def test_demo_booking_is_waiting(demo):
    assert demo.get(f"/threads/{demo.demo_thread()}").json()["status"] == "interrupted"


def test_demo_fills_the_portal_by_running_the_examples(demo):
    note = demo.folder / "data" / "showcase.json"
    demo.wait_for(lambda: note.exists() and json.loads(note.read_text())["is_finished"])

    with psycopg.connect(demo.details["database_url"]) as database:
        runs = database.execute("SELECT graph_id, status FROM consistency_run").fetchall()
        effects = database.execute("SELECT status FROM consistency_effect").fetchall()
        threads = database.execute(
            "SELECT thread_id FROM consistency_thread WHERE status = 'interrupted'"
        ).fetchall()
        shapes = database.execute(
            "SELECT DISTINCT shape_id FROM consistency_thread WHERE graph_id = 'documents'"
        ).fetchall()
    assert runs.count(("documents", "error")) == 2
    assert effects.count(("unknown",)) == 1
    assert len(threads) == 3
    assert len(shapes) == 2  # Versions 1 and 2.


def test_second_up_on_the_same_data_is_refused(demo):
    family = demo.children("redis-server|postgres|portal (web|worker)")
    assert len(family) == 4
    assert "already running" in Up(demo.folder, port=demo.port).refusal()
    assert demo.up_json.exists()
    assert all(map(processes.is_alive, family))


def test_whatever_dies_is_restarted_and_the_printed_request_works(demo):
    for pattern in (
        "redis-server",
        "bin/postgres",
        "sandbox/server",
        "portal web",
        "portal worker",
    ):
        [victim] = demo.children(pattern)
        victim.kill()
        demo.wait_for(lambda p=pattern, old=victim: set(demo.children(p)) - {old})
    demo.wait_for(lambda: demo.get("/ready").is_success)
    assert "__interrupt__" in demo.try_the_printed_request()


@pytest.mark.soak
def test_start_after_kill_9_recovers_and_ctrl_c_through_make_leaves_nothing(tmp_path):
    with ExitStack() as starts:
        first = starts.enter_context(Up(tmp_path, "--demo")).ready()
        thread = first.demo_thread()
        first.wait_for((tmp_path / "data" / "showcase.json").exists)

        def start_again(command):
            up = starts.enter_context(Up(tmp_path, "--demo", command=command, port=first.port))
            up.wait_for(lambda: not up.up_json.exists())
            assert "Interlock is ready" not in up.output
            assert up.ready().details == first.details
            assert up.demo_thread() == thread
            assert not up.children("portal showcase")
            assert up.get(f"/threads/{thread}").json()["status"] == "interrupted"
            return up

        orphans = first.family()
        first.process.kill()
        first.process.wait()
        second = start_again(UP)
        assert not any(map(processes.is_alive, orphans))

        processes.kill([psutil.Process(second.process.pid), *second.family()])
        start_again(["make", "-C", str(REPOSITORY), "up"]).stop(signal.SIGINT)


@pytest.mark.soak
def test_own_config_and_servers_are_used(tmp_path_factory):
    folder, servers = tmp_path_factory.mktemp("up"), tmp_path_factory.mktemp("servers")
    write_config(folder)
    postgres = PrivatePostgres(servers / "postgres", "password", free_port())
    redis = PrivateRedis(servers / "redis", "password", free_port())
    env = {"DATABASE_URL": postgres.url, "REDIS_URL": redis.url}
    with ExitStack() as stack:
        for server in (postgres, redis):
            stack.callback(server.stop)
            server.start()
        options = ["--config", "mine.json", "--demo", "--workers", "2"]
        up = stack.enter_context(Up(folder, *options, env=env)).ready()

        assert "no graph named 'booking'" in up.output
        assert up.try_the_printed_request() == {"said": "hello"}
        assert len(up.children("portal worker")) == 2
        assert not up.children("postgres|redis-server")
        listed = beside(folder, "graphs", "list")
        assert "greeter\tactive" in listed.stdout
        assert "A graph file may print" in listed.stderr
        assert up.stop(signal.SIGHUP) == 0
        assert redis.running
        with psycopg.connect(postgres.url) as connection:
            assert connection.execute("SELECT count(*) FROM django_migrations").fetchone() > (0,)


@contextmanager
def ordinary_user():
    """A folder of the account `nobody`, and the arguments that make `Up` run as it."""
    nobody = pwd.getpwnam("nobody")
    account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    with tempfile.TemporaryDirectory() as folder:
        shutil.chown(folder, nobody.pw_uid)
        env = {"PYTHONPATH": f"{REPOSITORY}:{sysconfig.get_path('purelib')}", "HOME": folder}

        def can_read(path):
            return subprocess.run(["test", "-r", path], **account).returncode == 0

        if not can_read(psutil.__file__) or not can_read(__file__):
            pytest.skip("An ordinary user cannot read this checkout.")
        python = Path(sys.executable).resolve()
        if not can_read(python):  # As when it was installed under /root.
            unused = shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc")
            copy = shutil.copytree(sys.base_prefix, Path(folder, "python"), ignore=unused)
            python = copy / "bin" / python.name
            env["LD_LIBRARY_PATH"] = str(copy / "lib")
        yield Path(folder), {"command": [python, *UP[1:]], "env": env, **account}


@pytest.mark.skipif(os.geteuid() != 0, reason="Every other test is already an ordinary user's.")
def test_ordinary_user_runs_the_bundled_agent_without_demo():
    with ordinary_user() as (folder, as_user), Up(folder, **as_user) as up:
        assert "__interrupt__" in up.ready().try_the_printed_request()
        assert not (folder / "data" / "demo.json").exists()
        assert up.stop() == 0


@pytest.mark.parametrize("step", ["redis-server", "portal prepare"])
def test_ctrl_c_during_start_up_leaves_nothing(tmp_path, step):
    with Up(tmp_path) as up:
        up.wait_for(lambda: up.children(step))
        assert up.stop(signal.SIGINT) == 0
        assert "Interlock is ready" not in up.output


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the process's memory map.")
def test_ctrl_c_while_up_is_still_importing_is_quiet(tmp_path):
    with Up(tmp_path) as up:
        maps = Path(f"/proc/{up.process.pid}/maps")
        up.wait_for(lambda: "psycopg" in maps.read_text())
        assert up.stop(signal.SIGINT) in (-signal.SIGINT, 0)


def test_damaged_up_json_is_named_by_other_commands_and_does_not_stop_up(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "up.json").write_text("{")
    [message] = beside(tmp_path, "keys", "list").stderr.splitlines()
    assert "up.json is damaged" in message
    with Up(tmp_path) as up:
        up.wait_for(lambda: not up.up_json.exists())


def test_broken_graph_file_is_named(tmp_path):
    write_config(tmp_path, "def broken(:")
    with Up(tmp_path, "--config", "mine.json") as up:
        assert "greeter.py" in up.refusal()
        assert not working_in(tmp_path)


def test_taken_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Up(tmp_path, port=port) as up:
            [message] = up.refusal().splitlines()
    assert f"Port {port} is in use" in message


def test_unreachable_redis_is_named_without_its_password(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"redis://:hunter2@127.0.0.1:{deaf.getsockname()[1]}"
        with Up(tmp_path, env={"REDIS_URL": url}) as up:
            [message] = up.refusal().splitlines()
    assert "REDIS_URL" in message
    assert "hunter2" not in message
