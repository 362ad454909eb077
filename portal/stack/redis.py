"""A private Redis. It keeps nothing on disk, since Postgres holds the truth."""

import signal
import subprocess
from typing import IO
from urllib.parse import quote

import psutil
from redis import Redis, RedisError

from portal.stack import processes, programs
from portal.stack.ports import HOST
from portal.stack.server import PrivateServer


class PrivateRedis(PrivateServer):
    name = "Redis"

    @property
    def url(self) -> str:
        return f"redis://:{quote(self.password, safe='')}@{HOST}:{self.port}/0"

    def _spawn(self, log: IO[bytes]) -> subprocess.Popen[bytes]:
        escaped = "".join(f"\\x{byte:02x}" for byte in self.password.encode())
        config = f'bind {HOST}\nport {self.port}\nrequirepass "{escaped}"\nsave ""\nappendonly no\n'
        process = subprocess.Popen(
            [programs.redis_server(), "-"],  # The config comes on stdin, where `ps` cannot see it.
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=self.folder,
            env={"LC_ALL": "C"},  # Redis refuses to start under a locale that is not installed.
            start_new_session=True,
        )
        assert process.stdin is not None
        with process.stdin:
            process.stdin.write(config.encode())
        return process

    def _answers(self) -> bool:
        try:
            with Redis.from_url(self.url, socket_timeout=2) as client:
                return bool(client.ping())
        except RedisError:
            return False

    def _end_processes(self) -> None:
        processes.end(processes.find(self._is_ours), signal.SIGTERM, grace=5)

    def _is_ours(self, process: psutil.Process) -> bool:
        is_server = process.name() in ("redis-server", "valkey-server")
        return is_server and self.folder.samefile(process.cwd())
