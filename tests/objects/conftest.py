import pytest
from django.conf import settings

from tests.objects.s3 import S3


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
def archive(database, s3, url, monkeypatch):
    monkeypatch.setattr(settings, "INTERLOCK_ARCHIVE_URL", url)
    monkeypatch.setattr(settings, "INTERLOCK_ARCHIVE_OPTIONS", s3.options)
    return url
