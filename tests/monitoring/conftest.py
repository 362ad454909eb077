import pytest

from tests.support.browser import Operator
from tests.support.cluster import GRAPHS, Cluster
from tests.support.servers import Servers

# With this lease only an operator can take a thread from a frozen worker in time.
ENV = {"INTERLOCK_LEASE_SECONDS": "600", "INTERLOCK_LOG_FORMAT": "json"}


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """On servers of its own, since a test freezes Redis."""
    folder = tmp_path_factory.mktemp("monitoring")
    env = ENV | {"INTERLOCK_LOG_LEVEL": "INFO"}
    with (
        Servers(folder) as servers,
        Cluster(servers, folder, GRAPHS / "monitoring.json", workers=2, env=env) as started,
    ):
        yield started


@pytest.fixture(scope="package")
def admin(cluster):
    return Operator(cluster)


@pytest.fixture(scope="package")
def operator(cluster):
    return Operator.in_groups(cluster, "olga", "Operator")
