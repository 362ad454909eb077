import secrets

import pytest

from consistency.encryption.keys import SETTING
from tests.support.cluster import GRAPHS, Cluster


@pytest.fixture(scope="package")
def cluster(servers, tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("versions"), {SETTING: secrets.token_hex(32)}
    with Cluster(servers, folder, GRAPHS / "versions.json", env=env) as cluster:
        yield cluster
