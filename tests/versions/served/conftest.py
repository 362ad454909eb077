import secrets

import pytest

from consistency.base.encryption_keys import SETTING
from tests.support.browser import Operator
from tests.support.cluster import GRAPHS, Cluster


@pytest.fixture(scope="package")
def shared_cluster(servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    env = {SETTING: secrets.token_hex(32), "VERSION_2": str(folder / "version 2")}
    with Cluster(servers, folder, GRAPHS / "versions.json", env=env) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """With `payout` at version 1."""
    (shared_cluster.folder / "version 2").unlink(missing_ok=True)
    return shared_cluster


@pytest.fixture(scope="package")
def admin(shared_cluster):
    return Operator(shared_cluster)
