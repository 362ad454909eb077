import pytest

from tests.support.cluster import GRAPHS, Cluster


@pytest.fixture(scope="session")
def basics(servers, tmp_path_factory):
    """Two web processes and two workers, serving `graphs/basics.py`."""
    folder = tmp_path_factory.mktemp("basics")
    with Cluster(servers, folder, GRAPHS / "basics.json", webs=2, workers=2) as cluster:
        yield cluster
