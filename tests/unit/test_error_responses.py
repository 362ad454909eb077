from consistency.storage.checkpoints.reader import CheckpointDeleted
from consistency.storage.objects.errors import StoreUnavailable
from portal.api.responses import error_response


def test_special_kind_of_refusal_keeps_the_status_of_its_kind():
    assert error_response(CheckpointDeleted()).status_code == 409


def test_client_is_not_told_where_the_archive_is():
    response = error_response(StoreUnavailable("Cannot use s3://private-bucket/threads"))
    assert response.status_code == 503
    assert b"private-bucket" not in response.content
