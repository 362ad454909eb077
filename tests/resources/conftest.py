import uuid

import pytest

from tests.resources.users import User
from tests.support.cluster import GRAPHS, Cluster


@pytest.fixture(scope="package")
def cluster(servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resources")
    with Cluster(servers, folder, GRAPHS / "resources.json", workers=2) as started:
        yield started


@pytest.fixture
def me(cluster):
    return User(cluster, str(uuid.uuid4()))


@pytest.fixture
def stranger(cluster):
    return User(cluster, str(uuid.uuid4()))
