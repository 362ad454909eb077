import gc

import environ
import pytest
from django.conf import settings
from django.db import connections
from hypothesis import settings as hypothesis_settings

from portal.deployment import deployments
from tests.support.sandbox import Sandbox
from tests.support.servers import Servers, with_path

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


def pytest_collection():
    """What collection imports stays for good, so the garbage collector need never visit it."""
    gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the marks.
def pytest_collection_modifyitems(items):
    """Keep tests that share a cluster in one process: a folder with fixtures, else a module."""
    for item in items:
        folder = item.path.parent
        group = folder if (folder / "conftest.py").exists() else item.path
        item.add_marker(pytest.mark.xdist_group(group.stem))


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Shared by many tests. One that stops or freezes a server starts `Servers` of its own."""
    with Servers(tmp_path_factory.mktemp("servers")) as started:
        yield started


@pytest.fixture(scope="session")
def database(servers, django_db_blocker):
    """Points this process at a database. Nothing is rolled back, so tests make their own rows."""
    database_url, _ = servers.fresh_urls()
    address = environ.Env.db_url_config(database_url)
    settings.DATABASES["default"].update(
        {key: address[key] for key in ("NAME", "USER", "PASSWORD", "HOST", "PORT")}
    )
    settings.REDIS_URL = with_path(servers.redis.url, 0)
    settings.CHANNEL_LAYERS["default"]["CONFIG"]["hosts"][0]["address"] = settings.REDIS_URL
    # As every process does at its start. Loaded inside a transaction, the graphs could time it out.
    deployments()
    with django_db_blocker.unblock():
        yield
        connections.close_all()


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    sandbox = Sandbox(tmp_path / "sandbox.db")
    sandbox.start()
    monkeypatch.setenv("SANDBOX_URL", sandbox.url)
    yield sandbox
    sandbox.kill()
    sandbox.http.close()
