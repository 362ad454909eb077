from django.apps import AppConfig
from django.db.models.signals import post_migrate


class PortalConfig(AppConfig):
    name = "portal"
    verbose_name = "Access"

    def ready(self) -> None:
        from consistency.approvals.listeners import listeners
        from consistency.operations.threads.erasing import erasers
        from consistency.queue.signals import run_ready
        from consistency.unfinished.due import effect_finders
        from portal.access.roles import sync_roles
        from portal.approved import find_effects
        from portal.live.topics import announce_inbox
        from portal.notices.outbox import add_action_notices, erase_notices
        from portal.worker.waking import wake_worker

        run_ready.connect(wake_worker)
        erasers.append(erase_notices)
        listeners.append(announce_inbox)
        listeners.append(add_action_notices)
        effect_finders.append(find_effects)
        post_migrate.connect(sync_roles, sender=self)
