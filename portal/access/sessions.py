"""Operators' sessions.

Deactivating a user ends their sessions for good. With encryption on, a database dump holds no
cookie that would open a session.
"""

import hashlib
from typing import Any

from asgiref.sync import sync_to_async
from django.contrib.auth import SESSION_KEY, user_logged_in
from django.contrib.sessions.backends import db
from django.db import connection
from django.dispatch import receiver
from django.http import HttpRequest
from django.utils import timezone

from consistency.base.encryption_keys import keyring
from portal.access.models import SessionEpoch

EPOCH = "epoch"
# The lengths differ, so that a stored digest is never accepted as a cookie.
COOKIE_LENGTH, DIGEST_LENGTH = 32, 40
HASH_COOKIES = f"""
UPDATE django_session
SET session_key = left(encode(sha256(convert_to(session_key, 'UTF8')), 'hex'), {DIGEST_LENGTH})
WHERE length(session_key) = {COOKIE_LENGTH}
"""


# Django salts a session's signature with the name of this class.
class SessionStore(db.SessionStore):
    """With encryption on, a session's row is named by a digest of its cookie."""

    _loaded_from: str | None = None

    def load(self) -> dict[str, Any]:
        row = self._rows(self.session_key).filter(expire_date__gt=timezone.now()).first()
        data = self.decode(row.session_data) if row else {}
        has_ended = SESSION_KEY in data and data.get(EPOCH, 0) != _epoch_of(data[SESSION_KEY])
        if row is None or has_ended:
            self._session_key = None
            return {}
        self._loaded_from = row.pk
        return data

    def create_model_instance(self, data: dict[str, Any]) -> Any:
        row = super().create_model_instance(data)
        digest = _digest_of(row.pk)
        if self._loaded_from != row.pk and (self._loaded_from == digest or keyring().writing):
            row.pk = digest
        return row

    def delete(self, session_key: str | None = None) -> None:
        self._rows(session_key or self.session_key).delete()

    # Django's own async methods would bypass the overrides above.
    async def aload(self) -> dict[str, Any]:
        return await sync_to_async(self.load)()

    async def acreate_model_instance(self, data: dict[str, Any]) -> Any:
        return await sync_to_async(self.create_model_instance)(data)

    async def adelete(self, session_key: str | None = None) -> None:
        await sync_to_async(self.delete)(session_key)

    def _rows(self, cookie: str | None) -> Any:
        is_cookie = cookie is not None and len(cookie) == COOKIE_LENGTH and cookie.isalnum()
        return self.model.objects.filter(
            pk__in=[cookie, _digest_of(cookie)] if cookie and is_cookie else []
        )


@receiver(user_logged_in)
def _note_epoch(request: HttpRequest, user: Any, **_: Any) -> None:
    request.session[EPOCH] = _epoch_of(user.pk)


def hash_stored_cookies() -> None:
    """For sessions that began while encryption was off. Their users stay logged in."""
    with connection.cursor() as cursor:
        cursor.execute(HASH_COOKIES)


def _epoch_of(user: int | str) -> int:
    return SessionEpoch.objects.filter(user_id=user).values_list("number", flat=True).first() or 0


def _digest_of(cookie: str) -> str:
    return hashlib.sha256(cookie.encode()).hexdigest()[:DIGEST_LENGTH]
