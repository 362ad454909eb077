import pytest

from tests.faults.rig import BRISK, Rig
from tests.support.browser import Operator
from tests.support.cluster import GRAPHS
from tests.support.proxy import Proxy
from tests.support.servers import Servers


@pytest.fixture(scope="package")
def rig(tmp_path_factory):
    """Its processes reach Postgres through `rig.proxy`, which a test can point elsewhere."""
    folder = tmp_path_factory.mktemp("failover")
    with Servers(folder) as servers:
        rig = Rig(servers, folder, config=GRAPHS / "failover.json", env=BRISK)
        with Proxy(rig.database_url) as rig.proxy:
            rig.env["DATABASE_URL"] = rig.proxy.url
            with rig:
                rig.operator = Operator(rig)
                yield rig
