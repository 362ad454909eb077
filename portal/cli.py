"""The `interlock` command, which is Django's `manage.py`."""

import gc
import os
import signal
import sys

# Django's own list has some fifty more, most of them for developing a Django project.
COMMANDS = {
    "up": "Run everything on this machine",
    "web": "Serve the API and the admin",
    "worker": "Run graphs",
    "migrate": "Create or update the tables",
    "check": "Check the settings; with --deploy, for production",
    "health": "Exit with 0 if a worker on this host is alive",
    "createsuperuser": "Add a login that may do everything",
    "changepassword": "Set a login's password",
    "axes_reset_username": "Lift a login lockout",
    "keys": "Create, list and revoke API keys",
    "graphs": "List, pause and resume graphs",
    "retry": "Carry on a failed run",
    "state": "Check, rehearse, apply and undo state migrations",
    "audit": "Review the graphs' code",
    "auditlog": "Verify or export the audit log",
    "import": "Bring threads in from a LangGraph checkpointer or an export",
    "export": "Write threads to files",
    "expire": "Delete what is past its retention limit",
    "restore": "See what a restored database would send, and let it",
    "reencrypt": "Rewrite stored data under a new key",
}


def main() -> None:
    if sys.argv[1:] in ([], ["help"], ["--help"], ["-h"]):
        print("Usage: interlock COMMAND [--help]\n")
        for name, purpose in COMMANDS.items():
            print(f"  {name:21}{purpose}")
        return
    if sys.argv[1:2] == ["up"]:
        # Until `up` sets its own handler it has started nothing, so Ctrl-C can simply end it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ["DJANGO_SETTINGS_MODULE"] = "portal.settings"
    # The modules stay for good, so the collector need not visit them, now or at the exit.
    gc.disable()
    import django
    from django.core.exceptions import ImproperlyConfigured
    from django.core.management import execute_from_command_line

    try:
        django.setup()
    except ImproperlyConfigured as error:
        sys.exit(str(error))
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
    # Once it has freed a block this large, glibc reuses smaller ones. Otherwise it gives each copy
    # of a large state back to the system, and faults the next one in page by page.
    bytes(31 * 2**20)
    execute_from_command_line(["interlock", *sys.argv[1:]])
