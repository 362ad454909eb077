"""Faults of processes, in a seeded order. Each waits until it can catch something in flight."""

import contextlib
import math
import os
import random
import signal
import threading
import time
from pathlib import Path

import httpx
import psycopg

from tests.support.proxy import Proxy

# By how many runs a fault strikes at the latest.
LATEST = {"rolling_upgrade": 150}
RUNNING = """
SELECT run.id, pid FROM consistency_run AS run
JOIN consistency_worker AS worker ON worker.id = worker_id WHERE status = 'running'
"""
UNFINISHED = "SELECT 1 FROM consistency_run WHERE id = ANY(%s) AND finished_at IS NULL"
CONSUMING = "SELECT 1 FROM consistency_worker WHERE pid = %s AND is_consuming"
HAS_HAD_ITS_CHANCE = """
SELECT 1 FROM consistency_worker WHERE pid = %s
    AND heartbeat_at > greatest(to_timestamp(%s), pg_postmaster_start_time()) + interval '4 s'
"""


class OutOfTime(Exception):
    pass


class Faults:
    """Each kind is a method that returns how many runs or requests it caught in flight."""

    def __init__(self, cluster, providers, api, evidence):
        self.cluster, self.providers, self.api, self.evidence = cluster, providers, api, evidence
        self.lease = float(cluster.env.get("INTERLOCK_LEASE_SECONDS", 20))
        self.is_over = threading.Event()
        self._victims = set()
        self._choosing = threading.Lock()

    def strike(self, lane):
        """Spread the lane's faults over the runs, so that a slow machine gets the same number."""
        evidence, dice = self.evidence, random.Random(f"{self.evidence.seed}/{[*lane]}")
        plan = [kind for kind in lane for _ in range(evidence.wanted_faults.get(kind, 0))]
        dice.shuffle(plan)
        with contextlib.suppress(OutOfTime):
            for number, kind in enumerate(plan):
                share = (number + dice.uniform(0.1, 0.6)) / len(plan)
                due = min(evidence.wanted_runs * share, LATEST.get(kind, math.inf))
                self._until(lambda due=due: self.api.runs_completed >= due)
                at = time.strftime("%X", time.gmtime())
                in_flight = getattr(self, kind)(random.Random(dice.random()))
                evidence.faults.append({"kind": kind, "at": at, "in_flight": in_flight})

    def kill_worker(self, dice):
        with self._frozen_worker(dice) as (worker, runs):
            self.cluster.kill(worker)
        self._replace_worker()
        return len(runs)

    def terminate_worker(self, dice):
        with self._frozen_worker(dice) as (worker, runs):
            worker.terminate()
            worker.send_signal(signal.SIGCONT)
            self._see_out(worker)
        self._replace_worker()
        return len(runs)

    def freeze_worker_briefly(self, dice):
        with self._frozen_worker(dice) as (_, runs):
            time.sleep(self.lease * dice.uniform(0.05, 0.4))
        return len(runs)

    def freeze_worker_past_lease(self, dice):
        """Stopped inside nodes, woken after others have finished its runs, and left to try to
        store its stale steps. So only the fence stands between it and a fork."""
        with self._frozen_worker(dice, fewest_steps=3) as (worker, runs):
            time.sleep(self.lease)
            self._until(lambda: not self.cluster.sql(UNFINISHED, runs))
            worker.send_signal(signal.SIGCONT)
            woken_at = time.time()
            self._until(lambda: self.cluster.sql(HAS_HAD_ITS_CHANCE, worker.pid, woken_at))
        return len(runs)

    def kill_web(self, dice):
        return self._replace_web(dice, self.cluster.kill)

    def terminate_web(self, dice):
        return self._replace_web(dice, lambda web: (web.terminate(), self._see_out(web)))

    def flush_redis(self, dice):
        runs = self._until(self._running)
        self.cluster.redis().flushall()
        return len(runs)

    def restart_redis(self, dice):
        return self._restart(self.cluster.servers.redis, signal.SIGKILL, dice)

    def restart_postgres(self, dice):
        return self._restart(self.cluster.servers.postgres, signal.SIGINT, dice)

    def kill_postgres(self, dice):
        return self._restart(self.cluster.servers.postgres, signal.SIGKILL, dice)

    def cut_worker_from_postgres(self, dice):
        return self._partition("DATABASE_URL", dice)

    def cut_worker_from_redis(self, dice):
        return self._partition("REDIS_URL", dice)

    def lose_provider_replies(self, dice):
        """Each provider acts on its next charge, and hangs up without answering."""
        with httpx.Client(trust_env=False, timeout=60) as http:

            def still_to_lose(**change):
                body = {"path": "/charges", **change}
                replies = [http.post(f"{url}/faults", json=body) for url in self.providers.values()]
                return sum(reply.json()["/charges"]["lose_replies"] for reply in replies)

            lost = still_to_lose(lose_replies=1)
            self._until(lambda: not still_to_lose())
        return lost

    def _partition(self, setting, dice):
        """A further worker's packets to that server vanish, until its runs have ended."""
        with Proxy(self.cluster.env[setting]) as proxy:
            with self._choosing:
                worker = self.cluster.start_worker(env={setting: proxy.url}, wait=False)
                self._victims.add(worker)

            def cut_off():
                runs = [row.id for row in self._running() if row.pid == worker.pid]
                proxy.is_dropping = bool(runs) and self._steps_of(worker) >= 2
                return proxy.is_dropping and runs

            runs = self._until(cut_off)
            self._until(lambda: not self.cluster.sql(UNFINISHED, runs))
            # Until it has given up on announcing their ends.
            time.sleep(dice.uniform(5, 7) if setting == "REDIS_URL" else 0)
            proxy.is_dropping, healed_at = False, time.time()
            proxy.cut()
            self._until(lambda: self.cluster.sql(HAS_HAD_ITS_CHANCE, worker.pid, healed_at))
            worker.terminate()
            self._see_out(worker)
        return len(runs)

    def _steps_of(self, worker):
        return len(list(Path(self.cluster.env["CHAOS_STEPS"]).glob(f"{worker.pid}.*")))

    def _restart(self, server, stop_signal, dice):
        runs = self._until(self._running)
        os.kill(server.pid, stop_signal)
        server.stop()
        time.sleep(dice.uniform(0, 2))
        server.start()
        return len(runs)

    def _replace_web(self, dice, end):
        web = dice.choice(self.cluster.webs)
        requests = self._until(lambda: self.api.open_requests[web.url])
        end(web)
        self.cluster.webs.remove(web)
        self.cluster.start_web(port=web.port)
        return requests

    def _replace_worker(self):
        worker = self.cluster.start_worker(wait=False)
        self._until(lambda: worker.poll() is not None or self.cluster.sql(CONSUMING, worker.pid))

    def _see_out(self, process):
        self._until(lambda: process.poll() is not None)
        if process.returncode not in (0, -signal.SIGTERM):
            self.evidence.surprises.append(f"{process.args} met SIGTERM with {process.returncode}")
        self.cluster.kill(process)

    @contextlib.contextmanager
    def _frozen_worker(self, dice, fewest_steps=1):
        """Yield a worker that no other fault is using, and the runs that it was stopped with."""

        def is_busy(worker):
            return worker.poll() is None and self._steps_of(worker) >= fewest_steps

        def catch():
            free = [each for each in self.cluster.workers if each not in self._victims]
            if workers := list(filter(is_busy, free)):
                worker = dice.choice(workers)
                worker.send_signal(signal.SIGSTOP)
                with contextlib.suppress(psycopg.OperationalError):
                    runs = [row.id for row in self._running() if row.pid == worker.pid]
                    if runs and is_busy(worker):
                        self._victims.add(worker)
                        return worker, runs
                worker.send_signal(signal.SIGCONT)
            return None

        def catch_alone():
            with self._choosing:
                return catch()

        worker, runs = self._until(catch_alone)
        try:
            yield worker, runs
        finally:
            worker.send_signal(signal.SIGCONT)
            self._victims.remove(worker)

    def _running(self):
        return self.cluster.sql(RUNNING)

    def _until(self, condition):
        while not self.is_over.is_set():
            with contextlib.suppress(psycopg.OperationalError):  # Another lane has stopped it.
                if result := condition():
                    return result
            time.sleep(0.2)
        raise OutOfTime
