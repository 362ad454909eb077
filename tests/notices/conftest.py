import pytest

from tests.notices.receivers import receiving


@pytest.fixture
def receiver():
    with receiving() as started:
        yield started
