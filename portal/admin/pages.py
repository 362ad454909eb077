"""What the admin's own pages have in common."""

from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.contrib.auth.decorators import permission_required
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

View = Callable[..., HttpResponse]


def staff_page(view: View, *permissions: str) -> View:
    """Needs a staff login and the permissions, checks the CSRF token, and is never cached."""
    return admin.site.admin_view(permission_required(permissions, raise_exception=True)(view))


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
