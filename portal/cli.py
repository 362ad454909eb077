"""The `interlock` command, which is Django's `manage.py`."""

import gc
import os
import signal
import sys

# The commands that `--help` lists. Django's own help has some fifty, most of them for developers.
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
    "retry": "Restart a failed run from its last good step",
    "state": "Check, rehearse, apply and undo state migrations",
    "audit": "Review the graphs' code",
    "auditlog": "Verify or export the audit log",
    "import": "Bring threads in from a LangGraph checkpointer or an export",
    "export": "Write threads to files",
    "expire": "Delete what is past its retention limit",
    "restore": "Show what a restored database would send, and confirm that it may",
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
    # Imported modules are never freed, so the garbage collector need not scan them, even at exit.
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
    # Freeing a block this large raises glibc's mmap threshold, so smaller blocks are reused.
    # Otherwise each copy of a large state is unmapped, and the next is faulted in page by page.
    bytes(31 * 2**20)
    execute_from_command_line(["interlock", *sys.argv[1:]])
