"""Adding notices to the outbox. A notice commits in the same transaction as its event."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now
from django.dispatch import receiver

from consistency.approvals.actions import open_actions_among
from consistency.approvals.kinds import kind_of
from consistency.approvals.models import group_renamed
from consistency.approvals.signals import ActionEvent
from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.values.errors import UnreadableValue, UnstorableValue
from consistency.base.values.jsonform import to_json
from consistency.records.audit import log
from consistency.records.question import Question
from portal.masking import Mask, mask_of
from portal.notices.models import TEST, Destination, Event, Notice, NoticeStatus

LARGEST_PROPOSALS = 64 * 1024

# A row for each action that some destination subscribes to. When an action is assigned to a further
# group, only that group's destinations that have had no notice of the action get one.
WANTED = """
SELECT action.id, action.name, action.graph_id, named.groups, approvals_needed, expires_at,
    question, edited_answer, client.name AS client, thread.thread_id, verdict, decided_by,
    thread.id AS thread, wanted.destinations, now()
FROM consistency_pendingaction AS action
CROSS JOIN LATERAL (SELECT action.groups || action.named_groups AS groups) AS named
JOIN LATERAL (
    SELECT array_agg(id) AS destinations FROM portal_destination AS destination
    WHERE is_active AND %(event)s = ANY(events) AND graph_id IN ('', action.graph_id)
        AND ("group" = '' OR "group" = ANY(named.groups))
        AND NOT (%(is_assigned)s AND ("group" = '' OR EXISTS (
            SELECT FROM portal_notice
            WHERE subject = 'action ' || action.id AND destination_id = destination.id
        )))
) AS wanted ON destinations IS NOT NULL
JOIN consistency_thread AS thread ON thread.id = action.thread_id
JOIN consistency_client AS client ON client.id = thread.client_id
LEFT JOIN consistency_decision AS decision ON decision.action_id = action.id
WHERE action.id = ANY(%(actions)s::bigint[]) ORDER BY action.id
"""
# Each email recipient gets a notice of their own, so that a refused address holds up no other.
ADD = """
INSERT INTO portal_notice (destination_id, recipient, event, subject, body)
SELECT id, coalesce(recipient, ''), %(event)s, %(subject)s,
    CASE WHEN has_arguments THEN %(full)s::bytea ELSE %(brief)s END
FROM portal_destination LEFT JOIN unnest(recipients) AS recipient ON true
WHERE id = ANY(%(destinations)s::bigint[])
"""
ERASE = """
WITH notice AS (DELETE FROM portal_notice WHERE subject = ANY(%(subjects)s::text[]) RETURNING id)
DELETE FROM portal_delivery WHERE notice_id = ANY(ARRAY(SELECT id FROM notice))
"""
SENT_AS = {ActionEvent.ASSIGNED: ActionEvent.OPENED}


class WantedAction(NamedTuple):
    """A row of `WANTED`."""

    id: int
    name: str
    graph_id: str
    groups: list[str]
    approvals_needed: int
    expires_at: datetime | None
    question: bytes
    edited_answer: bytes | None
    client: str
    thread_id: str
    verdict: str | None
    decided_by: str | None
    thread: int
    destinations: list[int]
    now: datetime


def body_of(event: str, at: datetime, data: dict[str, Any]) -> bytes:
    return payloads.dump(to_json({"type": event, "timestamp": at, "data": data}))


async def add_action_notices(change: ActionEvent, actions: list[int]) -> None:
    is_assigned = change == ActionEvent.ASSIGNED
    event = f"action.{SENT_AS.get(change, change)}"
    if event not in Event.values:
        return
    for action in await postgres.fetch_as(
        WantedAction, WANTED, event=event, actions=actions, is_assigned=is_assigned
    ):
        mask = await mask_of(action.thread, action.graph_id)
        proposals = None if mask.may_lack_names else _proposals(action, mask)
        site = settings.INTERLOCK_PUBLIC_URL
        data = {
            "action_id": action.id,
            "name": mask.text(action.name),
            "graph_id": action.graph_id,
            "client": action.client,
            "thread_id": action.thread_id,
            "groups": sorted({*action.groups}),
            "approvals_needed": action.approvals_needed,
            "still_needs": await _still_needs(action.id),
            "expires_at": action.expires_at,
            "verdict": action.verdict,
            "decided_by": action.decided_by,
            "url": f"{site}/admin/inbox/{action.id}/" if site else None,
        }
        await postgres.fetch(
            ADD,
            destinations=action.destinations,
            event=event,
            subject=f"action {action.id}",
            brief=body_of(event, action.now, data),
            full=body_of(event, action.now, data | {"proposals": proposals}),
        )


async def erase_notices(subjects: list[str]) -> None:
    await postgres.fetch(ERASE, subjects=subjects)


@receiver(group_renamed)
def follow_group(old: str, new: str, **signal: Any) -> None:
    Destination.objects.filter(group=old).update(group=new)


async def _still_needs(action: int) -> list[dict[str, Any]]:
    try:
        unmet = [each for one in await open_actions_among([action]) for each in one.needs.unmet]
    except UnreadableValue:
        return []
    return [{"groups": each.groups, "approvals": each.missing} for each in unmet]


def _proposals(action: WantedAction, mask: Mask) -> list[dict[str, Any]] | None:
    """The action's proposals, with operators' edits, and with secrets masked.

    None if they are too large or unreadable, because the event must still commit.
    """
    try:
        kind = kind_of(Question.load(action.question))
        edited = action.edited_answer
        proposals = [
            {key: getattr(each, key) for key in ("name", "description", "args", "is_refused")}
            for each in (kind.proposals_in(payloads.load(edited)) if edited else kind.proposals())
        ]
        proposals = mask.hide(proposals)
        return proposals if len(to_json(proposals)) <= LARGEST_PROPOSALS else None
    except (UnreadableValue, UnstorableValue):
        return None


def add_test_notice(destination: Destination, by: str) -> None:
    body = body_of(TEST, datetime.now(UTC), {"sent_by": by})
    Notice.objects.bulk_create(
        Notice(destination=destination, recipient=each, event=TEST, subject=TEST, body=body)
        for each in destination.recipients or [""]
    )


@transaction.atomic
def resend(notices: QuerySet[Notice], by: str) -> int:
    """Make each notice due now, with its old message id and a fresh retry schedule."""
    keys = list(notices.values_list("id", flat=True))
    for key in keys:
        log.record_with_orm(by, "notice.resent", f"notice {key}")
    return Notice.objects.filter(id__in=keys).update(
        status=NoticeStatus.PENDING, due_at=Now(), finished_at=None, round_tries=0
    )
