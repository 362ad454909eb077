import contextlib
import os
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import httpx
from django.core.management import CommandError

from consistency.base.connections.loops import run_sync
from portal.access.keys import digest_of
from portal.access.models import ApiKey
from portal.deployment import find_deployment
from portal.management.base import ServerCommand, add_config_option
from portal.stack import showcase
from portal.stack.data_dir import DataDir


class Command(ServerCommand):
    help = "The last step of a first `up --demo`: run the bundled agents, to fill the portal."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("data_dir", type=Path)
        parser.add_argument("url")
        add_config_option(parser)

    def handle(self, *args: Any, data_dir: Path, url: str, **options: Any) -> None:
        data = DataDir(data_dir)
        api_key = data.secrets().api_key
        client = ApiKey.objects.get(digest=digest_of(api_key)).client_id
        old = find_deployment("documents")
        # Written first, so that an interrupted demo is not played a second time.
        data.write("showcase.json", {"is_finished": False})
        for given in showcase.OLD_DOCUMENTS:
            with contextlib.suppress(showcase.NotOurs):
                run_sync(showcase.run_on_old_code(old, client, given))
        try:
            showcase.play_scenes(url, api_key, os.environ["SANDBOX_URL"])
        except httpx.HTTPError as error:
            raise CommandError(f"The demo could not be completed: {error}") from error
        data.write("showcase.json", {"is_finished": True})
