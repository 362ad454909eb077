"""A real Postgres and Redis, from which each user gets a freshly migrated database."""

import base64
import fcntl
import hashlib
import hmac
import itertools
import os
import secrets
import shutil
import subprocess
from urllib.parse import urlsplit

import psycopg

from portal.stack.ports import free_port
from portal.stack.postgres import PrivatePostgres
from portal.stack.redis import PrivateRedis
from tests.support import shortcuts

INTERLOCK = shortcuts.interlock()


def with_path(url, path):
    return urlsplit(url)._replace(path=f"/{path}").geturl()


class Servers:
    def __init__(self, folder, env=None):
        """`env` is added to the environment in which the tables are made."""
        self._env = env or {}
        self.postgres = PrivatePostgres(folder / "postgres", secrets.token_hex(8), free_port())
        self.redis = PrivateRedis(folder / "redis", secrets.token_hex(8), free_port())
        self._numbers = itertools.count(1)

    def __enter__(self):
        try:
            self.redis.start()
            if shortcuts.folder() and not self._env:
                _copy_template(self.postgres)
                self.postgres.start()
            else:
                self.postgres.start()
                # Its database stays unused after this, as the template of the others.
                _migrate(self.postgres, self._env)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.redis.stop()
        self.postgres.stop()

    def fresh_urls(self):
        """A new database, and a Redis database number to go with it."""
        number = next(self._numbers)
        template = urlsplit(self.postgres.url).path[1:]
        with psycopg.connect(with_path(self.postgres.url, "template1"), autocommit=True) as admin:
            admin.execute(f'CREATE DATABASE test_{number} TEMPLATE "{template}"')
        # Number 0 is for the tests that run in this process, and so last the whole session.
        return with_path(self.postgres.url, f"test_{number}"), with_path(
            self.redis.url, 1 + number % 15
        )


def _migrate(postgres, env):
    environment = os.environ | env | {"DATABASE_URL": postgres.url}
    subprocess.run([*INTERLOCK, "migrate", "-v0"], env=environment, check=True)


def _copy_template(postgres):
    """Give it the data and the password of a migrated Postgres, which the first caller makes."""
    folder = shortcuts.folder()
    password = folder / "password"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not password.exists():
            _make_template(PrivatePostgres(folder / "postgres", postgres.password, free_port()))
            password.write_text(postgres.password)
    postgres.password = password.read_text()
    shutil.copytree(folder / "postgres" / "data", postgres.data)


def _make_template(postgres):
    postgres.start()
    try:
        with psycopg.connect(postgres.url, autocommit=True) as admin:
            # Tests kill Postgres and never the machine, so nothing written is lost.
            admin.execute("ALTER SYSTEM SET fsync = off")
            admin.execute(f"ALTER ROLE CURRENT_USER PASSWORD '{_cheap_hash(postgres.password)}'")
        _migrate(postgres, {})
    finally:
        postgres.stop()


def _cheap_hash(password):
    """For SCRAM, with one round. Each new connection would otherwise compute 4,096."""
    salt = secrets.token_bytes(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, iterations=1)
    stored_key = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    server_key = hmac.digest(salted, b"Server Key", "sha256")
    parts = (base64.b64encode(part).decode() for part in (salt, stored_key, server_key))
    return "SCRAM-SHA-256$1:{}${}:{}".format(*parts)
