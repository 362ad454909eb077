"""Columns and filters that several of Django's model lists share."""

from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest

from portal.admin.showing import ago, badge
from portal.deployment import deployments


@admin.display(description="status")
def state(row: Any) -> str:
    return badge(row.status)


def graph(row: Any) -> str:
    return str(row.graph_id)


def created(row: Any) -> str:
    return ago(row.created_at)


class GraphFilter(admin.SimpleListFilter):
    """Offers the deployed graphs. Django's own filter would read the whole table to find them."""

    title = "graph"
    parameter_name = "graph"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(name, name) for name in deployments()]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(graph_id=self.value()) if self.value() else queryset
