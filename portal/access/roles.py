"""The ready-made groups. Each has the permissions of the one before it, and more."""

from typing import Any

from django.apps import apps
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Group, Permission

ROLES = {
    "Viewer": [
        "consistency.view_auditentry",
        "consistency.view_effect",
        "consistency.view_graph",
        "consistency.view_pendingaction",
        "consistency.view_rule",
        "consistency.view_run",
        "consistency.view_statemigration",
        "consistency.view_thread",
        "consistency.view_worker",
        "portal.view_cron",
    ],
    "Operator": [
        "consistency.add_run",
        "consistency.change_run",
        "consistency.decide_pendingaction",
        "consistency.settle_effect",
    ],
    "Admin": ["*"],
}


def sync_roles(using: str = "default", **signal: Any) -> None:
    """Runs after every `migrate`, and leaves the groups' members alone."""
    for app in apps.get_app_configs():
        create_permissions(app, verbosity=0, using=using)  # Django may not have got to them yet.
    known = {
        f"{each.content_type.app_label}.{each.codename}": each
        for each in Permission.objects.using(using).select_related("content_type")
    }
    held: set[str] = set()
    for role, added in ROLES.items():
        held.update(known if "*" in added else added)
        group, _ = Group.objects.using(using).get_or_create(name=role)
        group.permissions.set([known[name] for name in held])
