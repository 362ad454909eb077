"""Starts `interlock` as a fork of a process that has done its imports, in a tenth of the time.

A fork is a real process, with its own pid, settings and connections, which a test can freeze or
kill. `server.py` makes the forks. `client.py` is the program that asks for one.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
CLIENT = [sys.executable, "-I", "-S", str(HERE / "client.py")]


@contextlib.contextmanager
def fork_server(address):
    """It loads little until the first client connects."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-P", HERE / "server.py", str(listener.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    with server:  # Closing its input ends it.
        yield


def client_command(address):
    """Takes the place of `interlock` in a command line."""
    return [*CLIENT, str(address)]


def is_client(command):
    return command[: len(CLIENT)] == CLIENT


class Fork:
    """Like the `Popen` of a client, except that the pid and the signals are those of its fork."""

    def __init__(self, command, *, env, **options):
        reading, writing = os.pipe()
        with os.fdopen(reading) as told:
            env = env | {"FORK_PID_TO": str(writing)}
            self._client = subprocess.Popen(command, env=env, pass_fds=[writing], **options)
            os.close(writing)
            self.pid = int(told.read())
        self.args, self.poll, self.wait = command, self._client.poll, self._client.wait

    @property
    def returncode(self):
        return self._client.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
