"""Choosing audit entries, and writing them as CSV or JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date, datetime, time
from typing import Any

from django.db.models import Q, QuerySet
from django.utils import timezone

from consistency.base.values.errors import UnreadableValue
from consistency.records.audit import chain, log
from consistency.records.audit.models import AuditLink

FORMATS = {"csv": "text/csv; charset=utf-8", "jsonl": "application/jsonl"}
CSV_COLUMNS = "position at actor event subject client thread_id detail hash".split()  # noqa: SIM905
# Where a spreadsheet could start a formula: at the start of a cell, or after a character at which
# it may split one, as it does at a semicolon in much of Europe. The signs include the wide forms.
FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[ "]*[-=+@\uff0d\uff1d\uff0b\uff20])|^(?=[\t\r\n])')

# The name of a thread's client, and the thread's id.
ThreadName = tuple[str, str]


@dataclass(frozen=True)
class Selection:
    # Part of an actor's name, or a whole subject, client or thread id.
    search: str = ""
    # Such as "key.revoked", or "key" for all of its kind.
    event: str = ""
    # Whole days in the configured time zone, both included.
    since: date | None = None
    until: date | None = None

    def links(self) -> QuerySet[AuditLink]:
        links, zone = chain.LINKS, timezone.get_current_timezone()
        if text := " ".join(self.search.split()):
            links = links.filter(
                Q(entry__actor__icontains=text)
                | Q(entry__subject__iexact=text)
                | Q(entry__client=self.search)
                | Q(entry__thread_id=self.search)
            )
        if self.event:
            links = links.filter(
                Q(entry__event=self.event) | Q(entry__event__startswith=f"{self.event}.")
            )
        if self.since:
            links = links.filter(entry__at__gte=datetime.combine(self.since, time.min, zone))
        if self.until:
            links = links.filter(entry__at__lte=datetime.combine(self.until, time.max, zone))
        return links


def export(
    selection: Selection,
    format: str,
    by: str,
    withheld_among: Callable[[set[ThreadName]], set[ThreadName]] = lambda threads: set(),
) -> Iterator[str]:
    """Record the export at once, and return its text in pieces.

    The details of a thread that is withheld are left out, like those that have been erased.
    """

    def shown(links: list[AuditLink]) -> Iterator[dict[str, Any]]:
        threads = [(link.entry.client, link.entry.thread_id) for link in links]
        withheld = withheld_among(set(threads))
        for link, thread in zip(links, threads, strict=True):
            yield row_of(link) | ({"detail": None, "salt": None} if thread in withheld else {})

    head = chain.current_head()
    chosen = {name: value for name, value in vars(selection).items() if value}
    log.record_with_orm(by, "audit.exported", "audit log", format=format, head=str(head), of=chosen)
    batches = map(shown, chain.in_batches(selection.links(), head.position))
    if format == "csv":
        return _as_csv(batches)
    return ("".join(f"{json.dumps(row)}\n" for row in rows) for rows in batches)


def row_of(link: AuditLink) -> dict[str, Any]:
    """The detail stays JSON text, since its exact bytes are what was hashed."""
    entry = link.entry
    try:
        detail = chain.detail_json(entry)
    except UnreadableValue as error:
        detail = json.dumps({"unreadable": str(error)}).encode()
    return {
        "position": link.position,
        "at": entry.at.isoformat(timespec="microseconds"),
        "actor": entry.actor,
        "event": entry.event,
        "subject": entry.subject,
        "client": entry.client,
        "thread_id": entry.thread_id,
        "detail": None if detail is None else detail.decode(errors="replace"),
        "salt": None if detail is None else entry.detail.salt.hex(),
        "detail_digest": entry.detail_digest.hex(),
        "hash": link.hash.hex(),
    }


def _as_csv(batches: Iterator[Iterator[dict[str, Any]]]) -> Iterator[str]:
    # Without the mark, Excel does not read the file as UTF-8.
    yield f"\N{BYTE ORDER MARK}{','.join(CSV_COLUMNS)}\r\n"
    for rows in batches:
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_ALL).writerows(
            [FORMULA.sub("'", str(row[column] or "")) for column in CSV_COLUMNS] for row in rows
        )
        yield text.getvalue()
