"""A real streaming standby of a test's Postgres, which can fall behind and take its place."""

import os
import shutil
import signal

import psycopg

from portal.stack import postgres_account, programs
from portal.stack.ports import free_port
from portal.stack.postgres import PrivatePostgres
from tests.support.waiting import wait_for


def program(name):
    """Only a few of Postgres's programs may be linked from a folder on PATH."""
    return (programs.postgres_folder() / "postgres").resolve().with_name(name)


def ask(server, statement, *params):
    with psycopg.connect(server.url, autocommit=True) as connection:
        cursor = connection.execute(statement, params or None)
        return cursor.fetchone()[0] if cursor.description else None


class Standby(PrivatePostgres):
    def __init__(self, primary):
        folder = primary.folder.with_name("standby")
        super().__init__(folder, primary.password, free_port())
        self.primary = primary

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def catch_up(self):
        written = ask(self.primary, "SELECT pg_current_wal_flush_lsn()")
        wait_for(lambda: ask(self, "SELECT pg_last_wal_replay_lsn() >= %s", written), 60)

    def fall_behind(self):
        """It has all that is committed so far, and gets nothing more."""
        self.catch_up()
        ask(self, "ALTER SYSTEM SET primary_conninfo = ''")
        ask(self, "SELECT pg_reload_conf()")
        wait_for(lambda: not ask(self, "SELECT count(*) FROM pg_stat_wal_receiver"), 60)

    def take_over(self):
        """Kill the primary, and come up promoted at its address."""
        os.kill(self.primary.pid, signal.SIGKILL)
        self.primary.stop()
        assert ask(self, "SELECT pg_promote()")
        self.stop()
        shutil.rmtree(self.primary.data)
        self.data.rename(self.primary.data)
        self.primary.start()

    def _create_cluster(self, log):
        self.data.mkdir(mode=0o700)
        postgres_account.hand_over(self.data)
        options = [
            "--write-recovery-conf",
            "--checkpoint=fast",
            "--no-sync",
            "-d",
            self.primary.url,
        ]
        command = [program("pg_basebackup"), *options]
        assert postgres_account.spawn(command, self.data, log).wait() == 0, self.log.read_text()
