"""The sidebar. It lists only the pages that the user may open."""

from typing import Any

from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import reverse

from consistency.approvals.models import PendingAction
from consistency.effects.models import Effect
from portal.admin.effects.unfinished import UNFINISHED_ACTIONS
from portal.admin.pages import require
from portal.live.topics import Topic

# Title, icon, URL name and permission.
GROUPS = {
    "": [
        ("Overview", "home", "admin:index", ""),
        ("Inbox", "inbox", "inbox", "consistency.view_pendingaction"),
        ("Unfinished", "assignment_late", "unfinished", "consistency.view_pendingaction"),
        ("Effects", "receipt_long", "effects", "consistency.view_effect"),
        ("Locks", "lock", "locks", "consistency.view_worker"),
    ],
    "Agents": [
        ("Threads", "forum", "admin:consistency_thread_changelist", "consistency.view_thread"),
        ("Runs", "play_circle", "admin:consistency_run_changelist", "consistency.view_run"),
        ("Failures", "error", "failures", "consistency.view_run"),
        ("Crons", "schedule", "admin:portal_cron_changelist", "portal.view_cron"),
        ("Graphs", "account_tree", "graphs", "consistency.view_graph"),
        ("Migrations", "upgrade", "migrations", "consistency.view_statemigration"),
    ],
    "Oversight": [
        ("Rules", "gavel", "admin:consistency_rule_changelist", "consistency.view_rule"),
        ("Destinations", "send", "admin:portal_destination_changelist", "portal.view_destination"),
        ("Notices", "outbox", "admin:portal_notice_changelist", "portal.view_notice"),
        ("Audit log", "history", "audit", "consistency.view_auditentry"),
    ],
    "Access": [
        ("Clients", "apps", "admin:consistency_client_changelist", "consistency.view_client"),
        ("API keys", "key", "admin:portal_apikey_changelist", "portal.view_apikey"),
        ("Users", "person", "admin:auth_user_changelist", "auth.view_user"),
        ("Groups", "group", "admin:auth_group_changelist", "auth.view_group"),
        ("API reference", "code", "api-reference", ""),
    ],
}
# By URL name: what is counted, the count's colour, and the topic that keeps it up to date.
COUNTS: dict[str, tuple[QuerySet[Any], str, Topic | None]] = {
    "inbox": (PendingAction.objects.filter(closed_at=None), "active", Topic.INBOX),
    "unfinished": (UNFINISHED_ACTIONS, "error", None),
    "effects": (Effect.objects.filter(status="unknown"), "error", None),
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


def count_fragment(request: HttpRequest, page: str) -> HttpResponse:
    if page not in COUNTS:
        raise Http404
    require(request, f"consistency.view_{COUNTS[page][0].model._meta.model_name}")
    return render(request, "unfold/helpers/app_list_badge.html", {"item": _badge(page)})


def _badge(page: str) -> dict[str, Any]:
    if page not in COUNTS:
        return {}
    rows, tone, topic = COUNTS[page]
    return {"page": page, "count": rows.count(), "tone": tone, "topic": topic}
