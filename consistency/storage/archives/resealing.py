"""Which archives `interlock reencrypt` must rewrite, and noting that it has."""

import uuid

from django.db.models import Q, QuerySet

from consistency.base import payloads
from consistency.storage.archives.models import Archive


def in_use() -> QuerySet[Archive]:
    return Archive.objects.filter(Q(discard_at=None) | Q(former_thread__isnull=False))


def note_resealed(archive: uuid.UUID) -> bool:
    return bool(in_use().filter(id=archive).update(sealed_with=payloads.prefix().hex()))
