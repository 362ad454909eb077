import pytest

from tests.console.cases import Cases
from tests.support.browser import Operator
from tests.support.cluster import GRAPHS, Cluster


@pytest.fixture(scope="package")
def console(servers, tmp_path_factory):
    with Cluster(servers, tmp_path_factory.mktemp("console"), GRAPHS / "console.json") as cluster:
        yield cluster


@pytest.fixture(scope="package")
def admin(console):
    return Operator(console)


@pytest.fixture
def cases(console, tmp_path):
    return Cases(console, tmp_path)
