"""What was decided before a question came again, or before a migration changed it."""

from dataclasses import dataclass

from consistency.approvals.kind import Proposal
from consistency.approvals.models import Cause, PendingAction
from portal.admin.inbox.rows import ACTIONS, Row
from portal.admin.inbox.wording import masked, wording_of

MOST_EARLIER = 5
CAUSES: dict[str, str] = {
    Cause.MIGRATED: "a migration has changed the thread's state since it was first asked",
    Cause.CHANGED: "the node ran again and asked something different",
    Cause.CORRECTED: "an admin has corrected the thread's stored values",
    Cause.UNDELIVERED: "the run that carried the decision ended without using it",
    Cause.REFUSED: "the thread did not fit the deployed code, and its run was refused",
}


@dataclass(frozen=True)
class Earlier:
    cause: str
    # The earlier actions that this action replaces, newest first.
    rows: list[Row]


@dataclass(frozen=True)
class Revised:
    """A gate stays the same action when a migration changes what it shows."""

    approvers: list[str]
    edit: Proposal | None


def earlier_of(row: Row) -> Earlier | None:
    rows, key = list[Row](), row.action.replaces_id
    while key and len(rows) < MOST_EARLIER and (action := ACTIONS.filter(id=key).first()):
        rows.append(Row(action, wording_of(action, row.wording.mask)))
        key = action.replaces_id
    cause = CAUSES.get(row.action.asked_again_because)
    return Earlier(cause, rows) if cause else None


def revision_of(row: Row) -> Revised | None:
    # A revision without an edited answer can only come from a migration.
    if not (row.open and row.open.revision and not row.open.edited_answer):
        return None
    given = sorted(row.action.approvals.all(), key=lambda each: each.id)
    approvers = [each.operator for each in given if each.revision < row.open.revision]
    edits = [masked(each, row.wording.mask) for each in row.open.edits[-1:]]
    return Revised(list(dict.fromkeys(approvers)), edits[0] if edits else None)


def successor_of(action: PendingAction) -> PendingAction | None:
    same_thread = PendingAction.objects.filter(thread=action.thread_id).only("id")
    return same_thread.filter(replaces=action).order_by("id").first()
