from django.apps import AppConfig


class PortalConfig(AppConfig):
    name = "portal"
    verbose_name = "Access"

    def ready(self) -> None:
        from consistency.runs.signals import run_ready
        from portal.worker.waking import wake_worker

        run_ready.connect(wake_worker)
