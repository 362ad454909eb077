"""What the admin's own pages have in common."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django import forms
from django.contrib import admin
from django.contrib.auth.decorators import permission_required
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import URLPattern, path

from consistency.base.errors import Forbidden, Invalid
from consistency.models import Client, Thread

PAGE_SIZE = 50
STATUSES: dict[type, int] = {Invalid: 422, Forbidden: 403}

View = Callable[..., HttpResponse]


class Page(NamedTuple):
    """One page of a list, and the links for `parts/pager.html`. A link not needed is empty."""

    rows: list[Any]
    first: str
    next: str


def route(url: str, view: View, *permissions: str, name: str = "") -> URLPattern:
    """A route that needs a staff login and the permissions, checks CSRF, and is never cached."""
    guarded = permission_required(permissions, raise_exception=True)(view)
    return path(url, admin.site.admin_view(guarded), name=name)


def require(request: HttpRequest, permission: str) -> None:
    if not request.user.has_perm(permission):
        raise PermissionDenied


def render_page(
    request: HttpRequest, template: str, title: str, *, status: int = 200, **context: Any
) -> HttpResponse:
    # A live page that fetches itself again has no use for the sidebar and its counts.
    is_refetch = "X-Live" in request.headers
    frame = {"frame": "portal/bare.html"} if is_refetch else admin.site.each_context(request)
    context = {**frame, "title": title, **context}
    return render(request, f"portal/{template}.html", context, status=status)


def render_list(
    request: HttpRequest, template: str, title: str, form: forms.Form, **context: Any
) -> HttpResponse:
    """A list that `form` filters. A filter that cannot be read makes the reply a 400."""
    status = 200 if form.is_valid() else 400
    return render_page(request, template, title, status=status, form=form, **context)


def page_of(
    request: HttpRequest, rows: QuerySet[Any] | list[Any], **cursor: Callable[[Any], object]
) -> Page:
    """Keyset pagination, because COUNT and OFFSET are slow on a million rows.

    `cursor` gives, from the last row shown, each query parameter that leads to the next page.
    """
    found = list(rows[: PAGE_SIZE + 1])
    filters = {name: value for name, value in request.GET.items() if name not in cursor}
    first = f"?{urlencode(filters)}" if cursor.keys() & request.GET.keys() else ""
    if len(found) <= PAGE_SIZE:
        return Page(found, first, "")
    place = {name: of(found[PAGE_SIZE - 1]) for name, of in cursor.items()}
    return Page(found[:PAGE_SIZE], first, f"?{urlencode(filters | place)}")


def keys_in(given: Iterable[str]) -> list[int]:
    """The given strings that are valid primary keys, as integers. The rest are dropped."""
    return [int(each) for each in given if each.isdecimal() and len(each) < 19]


def threads_named(thread_id: str) -> list[int]:
    # Listing every client lets Postgres use the index on (client, thread_id).
    clients = list(Client.objects.values_list("id", flat=True))
    threads = Thread.objects.filter(client__in=clients, thread_id=thread_id)
    return list(threads.values_list("id", flat=True))


def status_of(refusal: Exception) -> int:
    return STATUSES.get(type(refusal), 409)
