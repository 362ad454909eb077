"""A private Postgres, with its data in `folder/data`."""

import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote

import psutil
import psycopg

from portal.stack import postgres_account, processes, programs
from portal.stack.ports import HOST
from portal.stack.server import PrivateServer

USER = DATABASE = "interlock"

# Sorting by bytes keeps indexes valid across system upgrades. The character type is what lets
# a case-insensitive search work beyond ASCII.
CHARACTER_TYPE = "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8"
INITDB_OPTIONS = [
    f"--username={USER}",
    "--pwfile=/dev/stdin",
    "--auth=scram-sha-256",
    "--encoding=UTF8",
    "--locale=C",
    f"--lc-ctype={CHARACTER_TYPE}",
]
SETTINGS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "max_connections": "200",
    "jit": "off",
    "timezone": "UTC",
    "logging_collector": "off",  # Fedora turns it on, which would hide errors from our log.
}


class PrivatePostgres(PrivateServer):
    name = "Postgres"

    @property
    def url(self) -> str:
        return f"postgresql://{USER}:{quote(self.password, safe='')}@{HOST}:{self.port}/{DATABASE}"

    @property
    def data(self) -> Path:
        return self.folder / "data"

    def _spawn(self, log: IO[bytes]) -> subprocess.Popen[bytes]:
        if not self.data.exists():
            self._create_cluster(log)
        postgres_account.hand_over(self.data)
        self._remove_stale_pid_file()
        major = (self.data / "PG_VERSION").read_text().strip()
        # Postgres shows the cluster's name in the title of each of its processes.
        settings = {**SETTINGS, "port": self.port, "cluster_name": processes.mark_of(self.folder)}
        options = [f"--{name}={value}" for name, value in settings.items()]
        command = [str(programs.postgres_folder(major) / "postgres"), *options]
        return postgres_account.spawn(command, self.data, log)

    def _create_cluster(self, log: IO[bytes]) -> None:
        """Runs initdb in a temporary folder and renames it, so `data` is complete or absent."""
        initdb = programs.postgres_folder() / "initdb"
        for abandoned in self.folder.glob("unfinished-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        unfinished = Path(tempfile.mkdtemp(prefix="unfinished-", dir=self.folder))
        postgres_account.hand_over(unfinished)
        with tempfile.TemporaryFile() as password:
            password.write(self.password.encode())
            password.seek(0)
            process = postgres_account.spawn([initdb, *INITDB_OPTIONS], unfinished, log, password)
        if process.wait() != 0:
            raise self._failure("could not create its data folder")
        unfinished.rename(self.data)

    def _remove_stale_pid_file(self) -> None:
        """Postgres will not start if any process has the pid in this file, even a zombie."""
        pid_file = self.data / "postmaster.pid"
        with suppress(FileNotFoundError, ValueError, psutil.NoSuchProcess):
            process = psutil.Process(abs(int(pid_file.read_text().partition("\n")[0])))
            try:
                if _is_postgres(process) and self.data.samefile(process.cwd()):
                    return  # Started by hand. Two servers on one folder would corrupt it.
            except (psutil.AccessDenied, PermissionError):
                return  # Postgres's own check decides.
        pid_file.unlink(missing_ok=True)

    def _answers(self) -> bool:
        try:
            with psycopg.connect(
                self.url, dbname="postgres", autocommit=True, connect_timeout=2, sslmode="disable"
            ) as connection:
                query = "SELECT 1 FROM pg_database WHERE datname = %s"
                if not connection.execute(query, [DATABASE]).fetchone():
                    connection.execute(f"CREATE DATABASE {DATABASE}")
        except psycopg.OperationalError as error:
            if "password authentication failed" in str(error):
                raise self._failure("was created with another password") from None
            return False
        return True

    def _end_processes(self) -> None:
        mark = processes.mark_of(self.folder)
        main = processes.find(lambda p: _is_postgres(p) and f"--cluster_name={mark}" in p.cmdline())

        def backends() -> list[psutil.Process]:
            return processes.find(
                lambda p: _is_postgres(p) and f" {mark}:" in " ".join(p.cmdline())
            )

        if main:
            processes.send(backends(), signal.SIGCONT)  # A frozen backend would delay shutdown.
            processes.end(main, signal.SIGINT, grace=30)  # SIGTERM would wait for every client.
        # A busy backend outlives a killed server, and keeps the next one from starting.
        processes.end(backends(), signal.SIGQUIT, grace=2)


def _is_postgres(process: psutil.Process) -> bool:
    return process.name() == "postgres" and processes.is_alive(process)
