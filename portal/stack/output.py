"""What `up` tells its user."""

import json
import shlex
import uuid
from contextlib import suppress
from typing import Any

from portal.stack.data_dir import Secrets


def say(message: str) -> None:
    # The terminal may be gone, and the processes must still be stopped.
    with suppress(OSError):
        print(message, flush=True)


def welcome(url: str, secrets: Secrets, graph: str, graph_input: dict[str, Any]) -> str:
    body = json.dumps({"assistant_id": graph, "input": graph_input, "if_not_exists": "create"})
    return f"""
Interlock is ready. Ctrl-C stops it.

  URL       {url}
  Inbox     {url}/admin/inbox/
  Username  {secrets.username}
  Password  {secrets.password}
  API key   {secrets.api_key}

Start a run{"" if graph_input else ", with your graph's own input"} (a new id makes a new thread):

  curl {url}/threads/{uuid.uuid4()}/runs/wait \\
    -H 'x-api-key: {secrets.api_key}' \\
    -H 'content-type: application/json' \\
    -d {shlex.quote(body)}
"""
