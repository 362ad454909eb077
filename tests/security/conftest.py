import sys
from pathlib import Path

import pytest

from tests.console.cases import Cases
from tests.notices.receivers import receiving
from tests.support.cluster import GRAPHS, Cluster


@pytest.fixture(scope="package")
def langsmith():
    """Stands where LangSmith would, so that no trace could leave this machine."""
    with receiving() as server:
        server.connections = []
        server.verify_request = lambda _, address: server.connections.append(address)
        yield server


@pytest.fixture(scope="package")
def cluster(servers, tmp_path_factory, langsmith):
    env = {
        "INTERLOCK_BODY_MB": "1",
        "INTERLOCK_LOG_LEVEL": "DEBUG",
        "LANGSMITH_ENDPOINT": langsmith.url,
        "LANGSMITH_API_KEY": "unused",
    }
    folder = tmp_path_factory.mktemp("security")
    program = [sys.executable, "-P", Path(__file__).with_name("slow_web.py")]
    cluster = Cluster(servers, folder, GRAPHS / "security.json", env=env, program=program)
    with cluster:
        yield cluster


@pytest.fixture
def cases(cluster, tmp_path):
    return Cases(cluster, tmp_path)
