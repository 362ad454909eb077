import pytest

from tests.support.browser import Operator, chromium
from tests.support.cluster import GRAPHS, Cluster


@pytest.fixture(scope="package")
def basics(servers, tmp_path_factory):
    """Two web processes and two workers, serving `graphs/basics.py`."""
    folder = tmp_path_factory.mktemp("basics")
    with Cluster(servers, folder, GRAPHS / "basics.json", webs=2, workers=2) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def pauses(servers, tmp_path_factory):
    """Serves `graphs/pauses.py`."""
    with Cluster(servers, tmp_path_factory.mktemp("pauses"), GRAPHS / "pauses.json") as cluster:
        yield cluster


@pytest.fixture(scope="package")
def operator(pauses):
    return Operator(pauses)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started
