"""Runs `interlock prepare` in a child, so that `up` never imports a user's graphs."""

import json
import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass

from portal.stack.children import Child, interlock, stop_together
from portal.stack.data_dir import Secrets
from portal.stack.errors import StackError
from portal.stack.supervisor import Supervisor


@dataclass(frozen=True)
class Prepared:
    graphs: list[str]
    bundled: bool


def prepare(supervisor: Supervisor, environment: Mapping[str, str], secrets: Secrets) -> Prepared:
    """Checks the graphs, applies migrations, and creates the first login and key if missing."""
    child = Child("prepare", interlock("prepare"), environment)
    login = {"api_key": secrets.api_key, "username": secrets.username, "password": secrets.password}
    # Temporary files rather than pipes, so that neither process waits for the other to read.
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout:
        stdin.write(json.dumps(login).encode())
        stdin.seek(0)
        try:
            child.launch(stdin, stdout)
            # No limit, because a migration of a large database takes as long as it takes.
            supervisor.wait_for(lambda: not child.running, "migrations", math.inf)
            exit_code = child.exit_code
        finally:
            stop_together([child], grace=2)
        stdout.seek(0)
        printed = stdout.read()

    if exit_code == 1:
        raise SystemExit(1)  # The child has printed the reason.
    if exit_code != 0 or not printed:
        raise StackError(f"The process that loads the graphs ended early, with status {exit_code}.")
    return Prepared(**json.loads(printed))
