import pytest
from django.conf import settings

from consistency.storage.archives.restoring import restore
from tests.objects.s3 import S3
from tests.support.holds import sql


@pytest.fixture(scope="session")
def s3():
    server = S3()
    yield server
    server.stop()


@pytest.fixture
def url(s3):
    yield s3.new_url()
    s3.meddler = None


@pytest.fixture
async def archive(database, s3, url, monkeypatch):
    monkeypatch.setattr(settings, "INTERLOCK_ARCHIVE_URL", url)
    monkeypatch.setattr(settings, "INTERLOCK_ARCHIVE_OPTIONS", s3.options)
    yield url
    # Other tests share the database, and have no object store.
    s3.meddler = None
    for row in sql("SELECT id FROM consistency_thread WHERE archive IS NOT NULL"):
        await restore(row.id)
