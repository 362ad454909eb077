"""The sidebar. It lists only the pages that the user may open."""

from typing import Any

from django.http import HttpRequest
from django.urls import reverse

from consistency.approvals.models import ActionStatus, PendingAction
from consistency.effects.models import Effect

# Title, icon, URL name and permission.
GROUPS = {
    "": [
        ("Overview", "home", "admin:index", ""),
        ("Inbox", "inbox", "inbox", "consistency.view_pendingaction"),
        ("Effects", "receipt_long", "effects", "consistency.view_effect"),
    ],
    "Agents": [
        ("Threads", "forum", "admin:consistency_thread_changelist", "consistency.view_thread"),
        ("Runs", "play_circle", "admin:consistency_run_changelist", "consistency.view_run"),
        ("Graphs", "account_tree", "graphs", "consistency.view_graph"),
    ],
    "Access": [
        ("Clients", "apps", "admin:consistency_client_changelist", "consistency.view_client"),
        ("API keys", "key", "admin:portal_apikey_changelist", "portal.view_apikey"),
        ("Users", "person", "admin:auth_user_changelist", "auth.view_user"),
        ("Groups", "group", "admin:auth_group_changelist", "auth.view_group"),
        ("Audit log", "history", "audit", "consistency.view_auditentry"),
        ("API reference", "code", "api-reference", ""),
    ],
}


def sidebar(request: HttpRequest) -> list[dict[str, Any]]:
    return [
        {
            "title": group,
            "items": [
                {"title": title, "icon": icon, "link": reverse(name), **_badge(name)}
                for title, icon, name, permission in pages
                if not permission or request.user.has_perm(permission)
            ],
        }
        for group, pages in GROUPS.items()
    ]


def _badge(name: str) -> dict[str, Any]:
    if name == "effects":
        return {"badge": Effect.objects.filter(status="unknown").count(), "badge_variant": "danger"}
    if name != "inbox":
        return {}
    waiting = PendingAction.objects.filter(status=ActionStatus.PENDING).count()
    return {"badge": waiting, "badge_variant": "primary"}
