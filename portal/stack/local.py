"""Starts the whole stack in order, and stops it in the reverse order."""

import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread

import httpx
from redis import Redis, RedisError, ResponseError

from portal.bundled import AGENTS
from portal.stack import children, demo, ports
from portal.stack.children import Child, interlock
from portal.stack.data_dir import DataDir
from portal.stack.errors import StackError
from portal.stack.output import say, welcome
from portal.stack.postgres import PrivatePostgres
from portal.stack.prepare import Prepared, prepare
from portal.stack.redis import PrivateRedis
from portal.stack.server import START_SECONDS, PrivateServer
from portal.stack.supervisor import StopRequested, Supervisor

WORKER_GRACE_SECONDS = 35  # A worker drains for up to 30.
READY_SECONDS = 120


@dataclass
class LocalStack:
    data: DataDir
    config: Path | None
    port: int
    workers: int
    demo: bool

    def __post_init__(self) -> None:
        self.url = f"http://{ports.HOST}:{self.port}"
        self.supervisor = Supervisor()
        self.on_exit = ExitStack()

    def run(self) -> None:
        """Returns once a signal has come and every process has ended."""
        self.supervisor.catch_signals()
        with self.data.locked(), self.on_exit:
            self.data.remove("up.json")
            try:
                self._start()
                self.supervisor.run_until_stopped()
            except StopRequested:
                say("Stopping.")
            finally:
                self.data.remove("up.json")

    def _start(self) -> None:
        self.secrets = self.data.secrets()
        self.environment = children.marked_environment(self.data.path)
        if not self.environment.get("INTERLOCK_SECRET_KEY"):
            self.environment["INTERLOCK_SECRET_KEY"] = self.secrets.secret_key
        self.environment.setdefault("INTERLOCK_PUBLIC_URL", self.url)
        if self.config:
            self.environment["INTERLOCK_CONFIG"] = str(self.config.expanduser().absolute())

        self._end_orphans()  # First, because one of them may hold the port.
        if not ports.is_free(self.port):
            raise StackError(f"Port {self.port} is in use or reserved. Choose another with --port.")
        self._start_servers()
        self.on_exit.callback(children.end_orphans, self.data.path)

        sandbox_url = self._start_sandbox() if self.demo else None
        prepared = prepare(self.supervisor, self.environment, self.secrets)
        if prepared.bundled and not sandbox_url:
            sandbox_url = self._start_sandbox()
        self._start_web_and_workers()
        if self.demo:
            self._leave_demo_booking(prepared)
        self._announce(prepared, sandbox_url)
        if self.demo and prepared.bundled and not self.data.read("showcase.json"):
            self._start_showcase()

    def _end_orphans(self) -> None:
        children.end_orphans(self.data.path)
        # Stopping needs only the folder, not the password or the port.
        PrivateRedis(self.data.path / "redis", "", 0).stop()
        PrivatePostgres(self.data.path / "postgres", "", 0).stop()

    def _start_servers(self) -> None:
        if url := self.environment.get("REDIS_URL"):
            _check_redis(url)  # `prepare` does the same for the database.
        else:
            port = self.data.port("redis", self.port)
            redis = PrivateRedis(self.data.path / "redis", self.secrets.redis_password, port)
            self.environment["REDIS_URL"] = self._start_server(redis)
        if not self.environment.get("DATABASE_URL"):
            port = self.data.port("postgres", self.port)
            password = self.secrets.postgres_password
            postgres = PrivatePostgres(self.data.path / "postgres", password, port)
            self.environment["DATABASE_URL"] = self._start_server(postgres)

    def _start_server(self, server: PrivateServer) -> str:
        self.on_exit.callback(server.stop)
        server.launch()
        self.supervisor.wait_for(server.is_ready, server.name, START_SECONDS)
        self.supervisor.watch(server)
        return server.url

    def _start_sandbox(self) -> str:
        port = self.data.port("sandbox", self.port)
        url = self.environment["SANDBOX_URL"] = f"http://{ports.HOST}:{port}"
        program = [sys.executable, str(AGENTS / "sandbox" / "server.py")]
        command = [*program, "--port", str(port), "--data", str(self.data.path / "sandbox.sqlite3")]
        self._start_children({"The sandbox": command}, grace=5)
        self._wait_for_http(f"{url}/ok")
        return url

    def _start_web_and_workers(self) -> None:
        # Workers start last and so stop first: clients still hear how the draining runs end.
        web = interlock("web", "--host", ports.HOST, "--port", str(self.port))
        self._start_children({"The web server": web}, grace=5)
        workers = {f"Worker {n + 1}": interlock("worker") for n in range(self.workers)}
        self._start_children(workers, grace=WORKER_GRACE_SECONDS)
        self._wait_for_http(f"{self.url}/ready")

    def _start_children(self, commands: dict[str, list[str]], grace: float) -> None:
        group = [Child(name, command, self.environment) for name, command in commands.items()]
        self.on_exit.callback(children.stop_together, group, grace)
        for child in group:
            child.launch()
            self.supervisor.watch(child)

    def _wait_for_http(self, url: str) -> None:
        def answers() -> bool:
            with suppress(httpx.HTTPError):
                reply = client.get(url)
                # A restored database is not ready until it is confirmed, which needs the admin.
                return reply.is_success or '"restore":' in reply.text
            return False

        with httpx.Client(timeout=2, trust_env=False) as client:  # No proxy can reach loopback.
            self.supervisor.wait_for(answers, url, READY_SECONDS)

    def _leave_demo_booking(self, prepared: Prepared) -> None:
        if demo.GRAPH not in prepared.graphs:
            say(f"No demo booking: this config has no graph named {demo.GRAPH!r}.")
            return
        # On a thread, so that the supervisor can handle signals and restart processes meanwhile.
        arguments = (self.url, self.secrets.api_key, self.data)
        booking = Thread(target=demo.leave_booking, args=arguments, daemon=True)
        booking.start()
        self.supervisor.wait_for(lambda: not booking.is_alive(), "the demo", READY_SECONDS)

    def _start_showcase(self) -> None:
        """Start-up does not wait for this process, and the supervisor does not restart it."""
        old_config = str(AGENTS / "version_1.json")
        command = interlock("showcase", str(self.data.path), self.url, "--config", old_config)
        child = Child("The demo", command, self.environment)
        self.on_exit.callback(children.stop_together, [child], 2)
        child.launch()

    def _announce(self, prepared: Prepared, sandbox_url: str | None) -> None:
        if sandbox_url and demo.GRAPH in prepared.graphs:
            say(welcome(self.url, self.secrets, demo.GRAPH, demo.INPUT))
        else:
            say(welcome(self.url, self.secrets, next(iter(prepared.graphs), "GRAPH"), {}))
        details = {
            "url": self.url,
            "api_key": self.secrets.api_key,
            "admin": {"username": self.secrets.username, "password": self.secrets.password},
            "database_url": self.environment["DATABASE_URL"],
            "redis_url": self.environment["REDIS_URL"],
        }
        if sandbox_url:
            details["sandbox_url"] = sandbox_url
        if config := self.environment.get("INTERLOCK_CONFIG"):
            details["config"] = str(Path(config).absolute())
        self.data.write("up.json", details)


def _check_redis(url: str) -> None:
    try:
        with Redis.from_url(url, socket_connect_timeout=5, socket_timeout=5) as client:
            client.ping()
    except (ResponseError, TypeError):
        pass  # Redis answered. `prepare` will say what is not supported about it.
    except (RedisError, ValueError) as error:
        raise StackError(f"Cannot use the Redis at REDIS_URL: {error}") from None
