import pytest

from tests.faults.rig import BRISK, Rig
from tests.support.servers import Servers


@pytest.fixture(scope="package")
def own_servers(tmp_path_factory):
    """These tests stop and freeze them."""
    with Servers(tmp_path_factory.mktemp("fault-servers")) as started:
        yield started


@pytest.fixture(scope="package")
def shared_rig(own_servers, tmp_path_factory):
    with Rig(own_servers, tmp_path_factory.mktemp("faults"), workers=2) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    """Two workers, with default settings."""
    with shared_rig.logging() as logged:
        yield shared_rig.with_workers(2)
        print(logged()[-5000:])


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(BRISK, id="brisk"),
        pytest.param({}, id="default", marks=pytest.mark.soak),
    ],
)
def paced(request, servers, tmp_path_factory):
    """For tests that wait out leases and drain periods: short ones, and the defaults in a soak."""
    with Rig(servers, tmp_path_factory.mktemp("paced"), workers=2, env=request.param) as rig:
        yield rig
