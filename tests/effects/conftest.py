import subprocess
import sys

import httpx
import pytest

from portal import bundled
from tests.effects.threads import InMemory, OnWorker
from tests.faults.rig import BRISK, Rig
from tests.support.browser import Operator
from tests.support.cluster import GRAPHS


@pytest.fixture(scope="package")
def sandbox(tmp_path_factory):
    data = tmp_path_factory.mktemp("sandbox") / "record.db"
    command = [sys.executable, bundled.AGENTS / "sandbox/server.py", "--port", "0", "--data", data]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        with httpx.Client(base_url=process.stdout.readline().split()[-1]) as client:
            yield client
        process.kill()


@pytest.fixture(scope="package")
def shared_rig(servers, sandbox, tmp_path_factory):
    env = BRISK | {"SANDBOX_URL": str(sandbox.base_url), "INTERLOCK_DRAIN_SECONDS": "0.2"}
    folder = tmp_path_factory.mktemp("effects")
    with Rig(servers, folder, config=GRAPHS / "effects.json", env=env) as rig:
        rig.operator = Operator(rig)
        yield rig


@pytest.fixture
def rig(shared_rig):
    """One worker, which a test may end."""
    return shared_rig.with_workers(1)


@pytest.fixture(params=["memory", "postgres"])
def thread_of(request, tmp_path, monkeypatch):
    """Makes threads for a test that both stores must pass."""
    if request.param == "postgres":
        rig = request.getfixturevalue("rig")
        return lambda graph, *script, **settings: OnWorker(rig, graph, *script, **settings)
    monkeypatch.setattr("consistency.effects.tries.RESEND_PAUSES", (0.01,) * 5)
    return lambda graph, *script, **settings: InMemory(tmp_path, graph, *script, **settings)
