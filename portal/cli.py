"""The `interlock` command, which is Django's `manage.py`."""

import os
import sys

from django.core.management import execute_from_command_line


def main() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "portal.settings"
    execute_from_command_line(["interlock", *sys.argv[1:]])
