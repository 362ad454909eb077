"""A real PgBouncer in transaction mode, in front of a test Postgres."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from portal.stack import postgres_account
from portal.stack.ports import free_port
from tests.support.proxy import with_port
from tests.support.waiting import wait_for

PROGRAM = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
CONFIG = """
[databases]
* = host=127.0.0.1 port={target}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {folder}/users
pool_mode = transaction
default_pool_size = 4
server_round_robin = 1
"""


@contextlib.contextmanager
def pgbouncer(database_url):
    """Yield the URL that reaches the same database through it."""
    target, port = urlsplit(database_url), free_port()
    url = with_port(database_url, port)

    def answers():
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(url):
            return True

    # It refuses to run as root, and another account cannot enter pytest's folders.
    with tempfile.TemporaryDirectory() as name:
        folder, account = Path(name), postgres_account.account()
        (folder / "users").write_text(f'"{target.username}" "{target.password}"\n')
        (folder / "ini").write_text(CONFIG.format(target=target.port, port=port, folder=folder))
        postgres_account.hand_over(folder)
        command = [PROGRAM, "--quiet", folder / "ini"]
        with subprocess.Popen(command, user=account and account.pw_uid) as process:
            try:
                wait_for(answers, what="PgBouncer answers")
                yield url
            finally:
                process.kill()
