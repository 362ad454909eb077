"""Reading the audit log in order, and checking it against its hashes."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from django.db.models import QuerySet

from consistency.base import payloads
from consistency.base.values.errors import UnreadableValue
from consistency.records.audit.log import SALT_SIZE, detail_digest, entry_digest
from consistency.records.audit.models import AuditEntry, AuditLink

BATCH = 500
EPOCH = datetime.fromtimestamp(0, UTC)
LINKS = AuditLink.objects.select_related("entry", "entry__detail")


class BrokenChain(Exception):
    """Its message names the first entry that is not as it was written."""


@dataclass(frozen=True)
class ChainHead:
    """A position in the chain, with its hash. A copy kept elsewhere reveals later tampering."""

    position: int = 0
    hash: bytes = b""

    @classmethod
    def parse(cls, text: str) -> "ChainHead":
        position, _, digits = text.strip().partition(":")
        head = cls(int(position), bytes.fromhex(digits))
        if head.position < 0 or len(head.hash) != (32 if head.position else 0):
            raise ValueError(text)
        return head

    def __str__(self) -> str:
        return f"{self.position}:{self.hash.hex()}"


def current_head() -> ChainHead:
    last = AuditLink.objects.order_by("position").last()
    return ChainHead(last.position, bytes(last.hash)) if last else ChainHead()


def in_batches(links: QuerySet[AuditLink], up_to: int) -> Iterator[list[AuditLink]]:
    """Oldest first. Positions are given in commit order, so none can appear behind the reader."""
    rest = links = links.filter(position__lte=up_to).order_by("position")
    while batch := list(rest[:BATCH]):
        yield batch
        rest = links.filter(position__gt=batch[-1].position)


def detail_json(entry: AuditEntry) -> bytes | None:
    """None if the detail has been erased."""
    if not hasattr(entry, "detail"):
        return None
    stored = payloads.load(entry.detail.data)
    if not isinstance(stored, bytes):
        raise UnreadableValue("It is not the detail of an audit entry.")
    return stored


def verify(known: ChainHead | None = None) -> tuple[ChainHead, int]:
    """Return the head and the number of erased details, or raise BrokenChain."""
    last, head, erased = current_head(), ChainHead(), 0
    for batch in in_batches(LINKS, last.position):
        for link in batch:
            if link.position != head.position + 1:
                raise BrokenChain(f"Entry {head.position + 1} is missing.")
            head = _next_head(head, link)
            erased += not hasattr(link.entry, "detail")
            if known and known.position == head.position and known != head:
                raise BrokenChain(f"The log up to entry {head.position} has been rewritten.")
    if head.position < max(last.position, known.position if known else 0):
        raise BrokenChain(f"Entry {head.position + 1} is missing.")
    if stray := AuditEntry.objects.filter(link=None).order_by("id").first():
        raise BrokenChain(f"The entry with row id {stray.id} is not in the chain.")
    return head, erased


def _next_head(head: ChainHead, link: AuditLink) -> ChainHead:
    entry = link.entry
    fields = [entry.actor, entry.event, entry.subject, entry.client, entry.thread_id]
    digest = entry_digest(fields, bytes(entry.detail_digest))
    microseconds = (entry.at - EPOCH) // timedelta(microseconds=1)
    linked = hashlib.sha256(head.hash + digest + microseconds.to_bytes(8, signed=True)).digest()
    if digest != bytes(entry.digest) or linked != bytes(link.hash):
        raise BrokenChain(f"Entry {link.position} has been altered.")
    if not _is_detail_intact(entry):
        raise BrokenChain(f"The detail of entry {link.position} has been altered.")
    return ChainHead(link.position, linked)


def _is_detail_intact(entry: AuditEntry) -> bool:
    try:
        detail = detail_json(entry)
    except UnreadableValue:
        return False
    if detail is None:
        return True
    salt = bytes(entry.detail.salt)
    # The length is checked, or bytes could be moved between the salt and the detail.
    return len(salt) == SALT_SIZE and detail_digest(salt, detail) == bytes(entry.detail_digest)
