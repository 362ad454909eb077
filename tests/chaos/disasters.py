"""Faults of the whole installation: its database goes back in time or fills up, or is upgraded."""

import contextlib
import subprocess
import time

import httpx
import psycopg
import pytest

from tests.chaos.faults import CONSUMING, Faults
from tests.support.disk import small_disk
from tests.support.servers import with_path
from tests.support.standby import Standby

LAST_PAYMENT = "SELECT coalesce(max(id), 0) FROM consistency_effect WHERE name = 'pay_and_resend'"
IS_PAID_SINCE = """
SELECT 1 FROM consistency_effect WHERE id > %s AND name = 'pay_and_resend' AND status = 'done'
"""
HAS_JUST_BEGUN = """
SELECT 1 FROM consistency_run WHERE status = 'running' AND graph_id = 'long_runs'
    AND updated_at > now() - interval '0.5 s'
"""
# A run that began in the restored database, and has come to an effect.
IS_HELD_OR_SENT = """
SELECT 1 FROM consistency_run AS run WHERE id > %s AND graph_id = 'payments' AND attempt > 0
    AND (status = 'pending' OR EXISTS (
        SELECT FROM consistency_effect WHERE run_id = run.id AND status = 'done'
    ))
"""


class Disasters(Faults):
    def __init__(self, *arguments, disk):
        super().__init__(*arguments)
        self.disk = disk

    def fail_over(self, dice):
        with Standby(self.cluster.servers.postgres) as standby:
            self._until(lambda: self.cluster.sql(HAS_JUST_BEGUN))
            with self.api.losing_commits():
                standby.fall_behind()
                runs = self._until_more_is_paid(dice)
                standby.take_over()
        return len(runs)

    def restore_dump(self, dice):
        """The processes live on, and find an older database at the same address."""
        url, dump = self.cluster.database_url, self.cluster.folder / "backup.dump"
        name, copy = url.rpartition("/")[2], with_path(url, "restored")
        with psycopg.connect(with_path(url, "postgres"), autocommit=True) as admin:
            admin.execute("CREATE DATABASE restored")
            with self.api.losing_commits():
                subprocess.run(["pg_dump", "-Fc", "-Z0", "-f", dump, url], check=True)
                subprocess.run(["pg_restore", "--no-owner", "-d", copy, dump], check=True)
                runs = self._until_more_is_paid(dice)
                admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
                admin.execute(f"ALTER DATABASE restored RENAME TO {name}")
                ((last_run,),) = self.cluster.sql("SELECT max(id) FROM consistency_run")
        begun_before = set(self.api.threads)
        self._until(lambda: self.cluster.sql(IS_HELD_OR_SENT, last_run))
        self.evidence.sent_while_held += [
            charge["booking_id"]
            for provider in self.providers.values()
            for charge in httpx.get(f"{provider}/charges", trust_env=False, timeout=60).json()
            if charge["booking_id"].partition("/")[0] not in begun_before
        ]
        self.cluster.command("restore", "confirm", input="")
        return len(runs)

    def fill_disk(self, dice):
        """Tables and the write-ahead log share it, so Postgres refuses writes or crashes."""
        runs, postgres = self._until(self._running), self.cluster.servers.postgres
        with self.disk.shrunk():
            time.sleep(dice.uniform(3, 6))
        self._until(lambda: not postgres.running or self.cluster.sql("SELECT 1"))
        if not postgres.running:
            postgres.start()
        return len(runs)

    def rolling_upgrade(self, dice):
        """From the first release, by the steps in the manual."""
        cluster, runs = self.cluster, self._until(self._running)
        del cluster.env["PYTHONPATH"]
        cluster.command("migrate")
        for old in [*cluster.workers]:
            new = cluster.start_worker(wait=False)
            self._until(lambda new=new: cluster.sql(CONSUMING, new.pid))
            if old is cluster.workers[0]:
                self._let_runs_pass(20)  # Old and new workers side by side.
            self._stop(old)
        for old in [*cluster.webs]:
            self._stop(old)
            cluster.webs.remove(old)
            cluster.start_web(port=old.port)
            self._let_runs_pass(10)
        self.api.is_upgraded = True
        return len(runs)

    def _stop(self, process):
        process.terminate()
        self._see_out(process)

    def _let_runs_pass(self, count):
        due = self.api.runs_completed + count
        self._until(lambda: self.api.runs_completed >= due)

    def _until_more_is_paid(self, dice):
        """So that the commits which are about to be lost hold a payment."""
        ((last,),) = self.cluster.sql(LAST_PAYMENT)
        self._until(lambda: self.cluster.sql(IS_PAID_SINCE, last))
        time.sleep(dice.uniform(0.3, 0.8))
        return self._until(self._running)


@contextlib.contextmanager
def disk_if_allowed(megabytes):
    """None where only root may mount one."""
    with contextlib.ExitStack() as stack:
        disk = None
        with contextlib.suppress(pytest.skip.Exception):
            disk = stack.enter_context(small_disk(megabytes))
        yield disk
