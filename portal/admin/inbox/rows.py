"""An action with all that a page shows of it."""

from dataclasses import dataclass

from consistency.approvals.models import PendingAction
from consistency.connections.loops import run_sync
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
    # What a bulk decision came to.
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
    return [Row(each, wording_of(each, masks[each.thread_id, each.graph_id])) for each in actions]
