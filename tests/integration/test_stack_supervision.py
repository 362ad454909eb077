import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

from portal.stack import children, processes, supervisor
from portal.stack.children import Child
from portal.stack.data_dir import DataDir
from portal.stack.errors import StackError

# Starts a process with an empty environment, and writes both pids to a file.
PARENT = """
import os, signal, subprocess, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN if sys.argv[2] == "stubborn" else signal.SIG_DFL)
child = subprocess.Popen(["sleep", "120"], env={})
with open(sys.argv[1], "w") as file:
    print(os.getpid(), child.pid, file=file)
child.wait()
"""


@pytest.fixture
def family():
    started = []

    def start(folder, manner="polite"):
        pids = folder / "pids"
        folder.mkdir(exist_ok=True)
        command = [sys.executable, "-c", PARENT, str(pids), manner]
        child = Child("parent", command, children.marked_environment(folder))
        started.append(child)
        child.launch()
        assert processes.wait_until(lambda: pids.exists() and "\n" in pids.read_text(), 30)
        return child, [psutil.Process(int(pid)) for pid in pids.read_text().split()]

    yield start
    children.stop_together(started, grace=0)


def all_end(members):
    return processes.wait_until(lambda: not any(map(processes.is_alive, members)), 5)


def test_child_that_ignores_sigterm_is_killed_with_its_group(family, tmp_path):
    child, members = family(tmp_path, "stubborn")
    children.stop_together([child], grace=0.2)
    assert all_end(members)


def test_group_of_a_dead_child_is_ended_when_it_restarts(family, tmp_path):
    child, members = family(tmp_path)
    watcher = supervisor.Supervisor()
    watcher.watch(child)
    processes.kill(members[:1])
    watcher.wait_for(lambda: child.running, "the restart", 10)
    assert all_end(members)


def test_only_orphans_of_this_folder_are_ended(family, tmp_path):
    _, ours = family(tmp_path / "ours")
    _, theirs = family(tmp_path / "theirs")
    children.end_orphans(tmp_path / "ours")
    assert not any(map(processes.is_alive, ours))
    assert all(map(processes.is_alive, theirs))


def test_crash_loop_backs_off_and_fails_the_start():
    watcher = supervisor.Supervisor()
    watcher.watch(Child("Worker 1", ["false"], os.environ))
    began = time.monotonic()
    with pytest.raises(StackError, match="Worker 1 keeps stopping"):
        watcher.wait_for(lambda: False, "nothing", 30)
    assert time.monotonic() - began >= 1.5


IN_A_TERMINAL = """
import os, signal, sys
from portal.stack.supervisor import StopRequested, Supervisor
signal.signal(signal.SIGHUP, signal.SIG_IGN)  # As if make had kept the signal to itself.
os.login_tty(os.open(sys.argv[1], os.O_RDWR))
supervisor = Supervisor()
supervisor.wait_for(iter([False, True]).__next__, "one round", 10)
os.write(1, b"!")
try:
    supervisor.wait_for(lambda: False, "the terminal to close", 10)
except StopRequested:
    sys.exit(42)
"""


def test_closed_terminal_is_a_request_to_stop():
    window, terminal = os.openpty()
    with subprocess.Popen([sys.executable, "-c", IN_A_TERMINAL, os.ttyname(terminal)]) as process:
        assert os.read(window, 1) == b"!"
        os.close(terminal)
        os.close(window)
    assert process.returncode == 42


def test_private_port_is_kept_while_it_is_free(tmp_path):
    data = DataDir(tmp_path)
    port = data.port("redis", web_port=8000)
    assert data.port("redis", web_port=8000) == port
    with socket.create_server(("127.0.0.1", port)):
        moved = data.port("redis", web_port=8000)
    assert moved != port
    assert data.port("redis", web_port=moved) != moved


def test_damaged_secrets_are_reported_and_not_replaced(tmp_path):
    (tmp_path / "secrets.json").write_text("{")
    with pytest.raises(StackError, match=r"secrets\.json is damaged"):
        DataDir(tmp_path).secrets()
    assert (tmp_path / "secrets.json").read_text() == "{"
