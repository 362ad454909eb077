import resource

import pytest

from tests.streams.model import MockModel
from tests.support.cluster import GRAPHS, Cluster


@pytest.fixture(scope="package")
def model():
    with MockModel() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="package")
def cluster(servers, model, tmp_path_factory):
    """Two web processes and a worker, serving `graphs/streams.py`."""
    folder, env = tmp_path_factory.mktemp("streams"), {"MOCK_MODEL_URL": model.url}
    # They start with too few descriptors for 1,000 streams. This process needs more as well.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, hard))
    with Cluster(servers, folder, GRAPHS / "streams.json", webs=2, env=env) as started:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
        yield started
