"""Which actions the inbox lists, and in what order.

Pages and "the next action" both continue from an action's place in the order, so they stay right
while colleagues decide, and need no count of the matches.
"""

from typing import Any
from urllib.parse import urlencode

from django import forms
from django.db.models import Exists, OuterRef, Q, QuerySet

from consistency.approvals.models import Approval, PendingAction
from consistency.base.values.jsonform import to_json
from consistency.models import Client
from consistency.operations.decide import Operator
from portal.admin.fields.choices import choices_of
from portal.admin.pages import threads_named
from portal.deployment import deployments
from portal.masking import graphs_with_secrets

MOST_WORDS = 8
SHOW = {
    "": "All waiting",
    "mine": "Mine to decide",
    "claimed": "Claimed by me",
    "escalated": "Escalated",
    "closed": "Closed",
}
SORT = {"": "Oldest first", "newest": "Newest first", "deadline": "Deadline first"}


class InboxFilter(forms.Form):
    q = forms.CharField(
        label="Search",
        required=False,
        max_length=200,
        widget=forms.SearchInput({"data-key": "/", "placeholder": "Words, or a thread id"}),
    )
    show = forms.ChoiceField(required=False, choices=SHOW.items())
    graph = forms.CharField(required=False, max_length=200)
    client = forms.ModelChoiceField(
        Client.objects.order_by("name"), required=False, empty_label="Every client"
    )
    sort = forms.ChoiceField(required=False, choices=SORT.items())

    def __init__(self, query: Any, operator: Operator) -> None:
        super().__init__(query, label_suffix="")
        self.operator = operator
        graphs = choices_of(deployments(), query.get("graph", ""), blank="Every graph")
        self.fields["graph"].widget = forms.Select(choices=graphs)
        self.is_valid()
        self.chosen = {name: value for name, value in self.cleaned_data.items() if value}
        self.is_history = self.chosen.get("show") == "closed"
        self.sort_by = "newest" if self.is_history else self.chosen.get("sort")

    @property
    def query(self) -> str:
        """The query string that carries these filters to the next page."""
        chosen = urlencode({name: self.data[name] for name in self.chosen})
        return f"?{chosen}" if chosen else ""

    @property
    def narrows(self) -> bool:
        return bool(self.errors or self.chosen.keys() - {"sort"})

    def ids(self, limit: int, after: PendingAction | None = None) -> list[int]:
        return self._first(self._matching(), limit, after)

    def next_for_me(self, action: PendingAction) -> int | None:
        """The next matching action that the operator can decide, wrapping round to the first."""
        others = self._matching().filter(self._mine(), closed_at=None)
        others = others.exclude(id=action.id)
        earlier = others.exclude(self._sorted_after(action))
        return next(iter(self._first(others, 1, action) or self._first(earlier, 1)), None)

    def _first(
        self, rows: QuerySet[PendingAction], limit: int, after: PendingAction | None = None
    ) -> list[int]:
        order = {"newest": ["-id"], "deadline": ["expires_at", "id"]}.get(self.sort_by or "")
        rows = rows.filter(self._sorted_after(after)) if after else rows
        return list(rows.order_by(*order or ["id"]).values_list("id", flat=True)[:limit])

    def _sorted_after(self, action: PendingAction) -> Q:
        if self.sort_by == "newest":
            return Q(id__lt=action.id)
        later = Q(id__gt=action.id)
        if self.sort_by != "deadline":
            return later
        same_deadline = later & Q(expires_at=action.expires_at)
        if action.expires_at is None:
            return same_deadline
        return same_deadline | Q(expires_at__gt=action.expires_at) | Q(expires_at=None)

    def _matching(self) -> QuerySet[PendingAction]:
        if self.errors:
            return PendingAction.objects.none()
        waiting = Q(closed_at=None)
        views = {
            "mine": self._mine(),
            "claimed": Q(claimed_by=self.operator.name),
            "escalated": Q(is_escalated=True),
        }
        rows = PendingAction.objects.filter(~waiting if self.is_history else waiting)
        rows = rows.filter(views.get(self.chosen.get("show", ""), Q()))
        if graph := self.chosen.get("graph"):
            rows = rows.filter(graph_id=graph)
        if client := self.chosen.get("client"):
            rows = rows.filter(thread__client=client)
        return rows.filter(_search(self.chosen["q"])) if "q" in self.chosen else rows

    def _mine(self) -> Q:
        me = self.operator
        approved = Approval.objects.filter(
            action=OuterRef("id"), revision=OuterRef("revision"), operator_id=me.id
        )
        is_for_me = Q(groups=[]) | Q(groups__overlap=list(me.groups))
        return is_for_me & Q(claimed_by__in=["", me.name]) & ~Q(Exists(approved))


def _search(text: str) -> Q:
    if threads := threads_named(text):
        return Q(thread__in=threads)
    # The stored text is JSON in folded case: ILIKE would take several times as long.
    words = [to_json(word).decode()[1:-1].casefold() for word in text.split()[:MOST_WORDS]]
    in_text = Q(*(Q(search_text__contains=word) for word in words))
    # Searching a graph's arguments would reveal its secrets piece by piece.
    if with_secrets := graphs_with_secrets():
        return (in_text & ~Q(graph_id__in=with_secrets)) | Q(name__icontains=text)
    return in_text
