"""A real Postgres and Redis, from which each user gets a freshly migrated database."""

import itertools
import os
import secrets
import subprocess
import sys
from urllib.parse import urlsplit

import psycopg

from portal.stack.ports import free_port
from portal.stack.postgres import PrivatePostgres
from portal.stack.redis import PrivateRedis

INTERLOCK = [sys.executable, "-P", "-m", "portal"]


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
            self.postgres.start()
            self.redis.start()
            # It stays unused after this, as the template of the others.
            environment = os.environ | self._env | {"DATABASE_URL": self.postgres.url}
            subprocess.run([*INTERLOCK, "migrate", "-v0"], env=environment, check=True)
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
