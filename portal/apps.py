from django.apps import AppConfig
from django.db.models.signals import post_migrate


class PortalConfig(AppConfig):
    name = "portal"
    verbose_name = "Access"

    def ready(self) -> None:
        from consistency.approvals.signals import actions_changed
        from consistency.operations.threads.erasing import subjects_erased
        from consistency.queue.status import run_ready
        from consistency.unfinished.due import effects_wanted
        from portal.access.roles import sync_roles
        from portal.approved import find_effects
        from portal.live.topics import Topic, announce
        from portal.notices.outbox import add_action_notices, erase_notices
        from portal.worker.waking import wake_worker

        run_ready.after_commit(wake_worker)
        actions_changed.after_commit(lambda *_: announce(Topic.INBOX))
        actions_changed.connect(add_action_notices)
        subjects_erased.connect(erase_notices)
        effects_wanted.connect(find_effects)
        post_migrate.connect(sync_roles, sender=self)
