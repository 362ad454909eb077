"""A fork must behave as a fresh `interlock` would, or the other tests would prove little."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.support.forking import Fork, is_client
from tests.support.servers import INTERLOCK
from tests.support.waiting import wait_for

pytestmark = pytest.mark.skipif(not is_client(INTERLOCK), reason="This run makes no forks.")

REPORT = """
import os, sys
from django.conf import settings
from django.db import connection
print(os.getcwd(), connection.settings_dict["NAME"], settings.INTERLOCK_CONCURRENCY, input())
print("fork" if sys.modules["__main__"].__file__.endswith("server.py") else "fresh")
sys.exit(3)
"""


def shell(code):
    return [*INTERLOCK, "shell", "--no-imports", "-c", code]


@pytest.mark.parametrize(("more", "kind"), [({}, "fork"), ({"PYTHONHASHSEED": "7"}, "fresh")])
def test_process_has_its_own_settings_folder_streams_and_status(tmp_path, more, kind):
    env = os.environ | {"DATABASE_URL": "postgres:///own", "INTERLOCK_CONCURRENCY": "7"} | more

    done = subprocess.run(
        shell(REPORT), env=env, cwd=tmp_path, input="typed", capture_output=True, text=True
    )

    assert (done.stdout.split(), done.returncode) == ([str(tmp_path), "own", "7", "typed", kind], 3)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_signal_that_ends_a_fork_is_its_status(number):
    fork = Fork(shell("import signal; signal.pause()"), env=dict(os.environ))

    fork.send_signal(number)

    assert fork.wait(20) == -number


def test_fork_does_not_outlive_its_client():
    code = "import os, signal; print(os.getpid(), flush=True); signal.pause()"
    with subprocess.Popen(shell(code), stdout=subprocess.PIPE) as client:
        fork = psutil.Process(int(client.stdout.readline()))
        client.kill()

    wait_for(lambda: not fork.is_running())
