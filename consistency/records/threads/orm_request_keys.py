"""`Idempotency-Key` for requests that use the ORM: those that create an assistant or a cron."""

from consistency.records.threads import models
from consistency.records.threads.request_keys import RequestKey


def reserve_with_orm(key: RequestKey) -> bool:
    """Return whether the request is a repeat."""
    row, is_new = models.RequestKey.objects.get_or_create(
        client_id=key.client, key=key.key, defaults={"fingerprint": key.fingerprint}
    )
    key.check_same_request(bytes(row.fingerprint))
    return not is_new
