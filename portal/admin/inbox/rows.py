"""An action with all that a page shows of it."""

import contextlib
from dataclasses import dataclass

from consistency.approvals.actions import OpenAction, open_actions_among
from consistency.approvals.models import ActionStatus, PendingAction
from consistency.approvals.needs import Needs
from consistency.base.connections.loops import run_sync
from consistency.base.values.errors import UnreadableValue
from portal.admin.inbox.wording import Wording, wording_of
from portal.masking import masks_of
from portal.text import visible

ACTIONS = (
    PendingAction.objects.select_related("thread__client", "decision")
    .prefetch_related("approvals")
    .defer("thread__metadata", "thread__searchable_values", "thread__searchable_metadata")
)


@dataclass
class Row:
    action: PendingAction
    wording: Wording
    # What `approve` and `reject` would read. Both are None for a closed or unreadable action.
    open: OpenAction | None = None
    needs: Needs | None = None
    # The result of a bulk decision on this action.
    result: str = ""
    has_failed: bool = False

    @property
    def name(self) -> str:
        return visible(self.wording.mask.text(self.action.name))

    @property
    def approvers(self) -> list[str]:
        current = (a for a in self.action.approvals.all() if a.revision == self.action.revision)
        return [each.operator for each in sorted(current, key=lambda each: each.id)]


def rows_of(ids: list[int]) -> list[Row]:
    found = ACTIONS.in_bulk(ids)
    actions = [found[key] for key in ids if key in found]
    masks = run_sync(masks_of((each.thread_id, each.graph_id) for each in actions))
    rows = [Row(each, wording_of(each, masks[each.thread_id, each.graph_id])) for each in actions]
    waiting = {
        row.action.id: row
        for row in rows
        if row.action.status == ActionStatus.PENDING and not row.wording.fault
    }
    for each in run_sync(open_actions_among(list(waiting))) if waiting else ():
        with contextlib.suppress(UnreadableValue):
            waiting[each.id].needs, waiting[each.id].open = each.needs, each
    return rows
