"""The `interlock` command, which is Django's `manage.py`."""

import os
import signal
import sys


def main() -> None:
    if sys.argv[1:2] == ["up"]:
        # Until `up` sets its own handler it has started nothing, so Ctrl-C can simply end it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from django.core.management import execute_from_command_line

    os.environ["DJANGO_SETTINGS_MODULE"] = "portal.settings"
    execute_from_command_line(["interlock", *sys.argv[1:]])
