"""One chaos run: start everything, play the workloads under faults, and gather the evidence."""

import asyncio
import contextlib
import io
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.chaos.client import Api, Client, Surprise
from tests.chaos.desk import Desk
from tests.chaos.disasters import Disasters, disk_if_allowed
from tests.chaos.evidence import Evidence, Thread
from tests.chaos.nodes import PROVIDERS
from tests.chaos.plan import LANES, UPGRADE, wanted_faults
from tests.chaos.settler import Settler, charges_at
from tests.chaos.workloads import workloads
from tests.support.cluster import Cluster
from tests.support.release import release_env
from tests.support.servers import Servers

HERE = Path(__file__).parent
# After the last fault, a client that is still waiting this much later is stuck.
SECONDS_TO_FINISH = 120
# In memory, and only as far as it is used.
DISK_MB = 8192


def run(options, folder):
    with contextlib.ExitStack() as stack:
        kinds = [*options.faults]
        disk = stack.enter_context(disk_if_allowed(DISK_MB)) if "fill_disk" in kinds else None
        if "fill_disk" in kinds and not disk:
            print("The disk is not filled in this run: only root may mount one.")
            kinds.remove("fill_disk")
        evidence = Evidence(options.seed, options.runs, wanted_faults(options.runs, kinds))
        providers = {name: stack.enter_context(provider(name, folder)) for name in PROVIDERS}
        env = {f"CHAOS_{name.upper()}": url for name, url in providers.items()}
        env["CHAOS_STEPS"] = tempfile.mkdtemp(prefix="steps-", dir=folder)
        env["CHAOS_WITHOUT"] = options.without
        release = release_env(folder / "release") if "rolling_upgrade" in kinds else {}
        servers = stack.enter_context(Servers(disk.folder if disk else folder, release))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))  # A cluster prints its log.
        counts = {"webs": 2, "workers": options.workers}
        cluster = Cluster(servers, folder, config(folder), env=env | release, **counts)
        stack.enter_context(cluster)
        asyncio.run(Experiment(options, cluster, providers, evidence, disk).run())
    return evidence


def config(folder):
    graphs = {name: f"{HERE}/graphs.py:{name}" for name in workloads()}
    path = folder / "langgraph.json"
    path.write_text(json.dumps({"dependencies": [str(HERE)], "graphs": graphs}))
    return path


@contextlib.contextmanager
def provider(name, folder):
    program = [sys.executable, HERE.parents[1] / "agents/sandbox/server.py"]
    command = [*program, "--port", "0", "--data", folder / f"{name}.db"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            # The delay leaves time for a fault between a charge and its reply.
            faults = {"honour_keys": name == "deduplicating", "delay": 0.1}
            httpx.post(f"{url}/faults", json=faults, trust_env=False, timeout=60).raise_for_status()
            yield url
        finally:
            process.kill()


class Experiment:
    def __init__(self, options, cluster, providers, evidence, disk):
        self.options, self.cluster, self.providers = options, cluster, providers
        self.evidence, self.disk = evidence, disk
        self.api = Api([web.url for web in cluster.webs], Desk(cluster, providers))
        self.api.is_upgraded = "rolling_upgrade" not in evidence.wanted_faults
        self.clients, self.recoveries = [], []
        self.has_enough = False

    async def run(self):
        evidence, started_at = self.evidence, time.monotonic()
        async with self.api.connected(self.cluster.api_key), asyncio.TaskGroup() as tasks:
            settling = tasks.create_task(Settler(self.cluster, self.providers, evidence).work())
            turns = enumerate(itertools.cycle(workloads().items()))
            players = [tasks.create_task(self._play(turns)) for _ in range(self.options.threads)]
            await self._strike()
            self.has_enough = True
            await asyncio.wait([*players, *self.recoveries], timeout=SECONDS_TO_FINISH)
            for task in (*players, *self.recoveries, settling):
                task.cancel()
            evidence.seconds = time.monotonic() - started_at
            await self._gather_evidence()

    async def _play(self, turns):
        while not self.has_enough:
            number, (name, workload) = next(turns)
            if getattr(workload, "NEEDS_UPGRADE", False) and not self.api.is_upgraded:
                continue
            thread = self.api.threads[f"{name}-{number}"] = Thread(f"{name}-{number}", name)
            self.api.in_use.add(thread.id)
            thread.is_set_back |= self.api.is_losing_commits
            client = Client(self.api, thread, random.Random(f"{self.options.seed}/{number}"))
            self.clients.append(client)
            playing = asyncio.create_task(_play_out(client, workload))
            try:
                # Once the commits are lost, what it waits for may never come.
                while not (
                    playing.done() or (thread.is_set_back and not self.api.is_losing_commits)
                ):
                    await asyncio.wait([playing], timeout=0.25)
            finally:
                playing.cancel()
                self.api.in_use.remove(thread.id)
            if thread.is_set_back:
                await asyncio.wait([playing])
                self.recoveries.append(asyncio.create_task(self._recover(client, workload)))
            else:
                playing.result()

    async def _recover(self, client, workload):
        thread = client.thread
        thread.is_played_out = False
        while not thread.is_played_out:
            while self.api.is_losing_commits:
                await asyncio.sleep(0.25)
            losses, thread.surprises = self.api.losses, []
            with _noting_surprise(thread):
                if recover := getattr(workload, "recover", None):
                    await recover(client)
                await client.until_at_rest()
            thread.is_played_out = losses == self.api.losses
        thread.fault = "".join(thread.surprises)

    async def _strike(self):
        """Return when every fault has struck and enough runs have completed, or time is up."""
        faults = Disasters(self.cluster, self.providers, self.api, self.evidence, disk=self.disk)
        pool = ThreadPoolExecutor(len(LANES))

        def strike(lane):
            return asyncio.wrap_future(pool.submit(faults.strike, lane))

        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.options.seconds):
                    await strike(UPGRADE)
                    await asyncio.gather(*map(strike, LANES))
                    while self._count_completed() < self.options.runs:
                        await asyncio.sleep(0.5)
        finally:
            faults.is_over.set()
            await asyncio.to_thread(pool.shutdown)  # Each lane first mends what it has broken.

    def _count_completed(self):
        """Not those of threads that were set back, which may have been lost."""
        threads = (each for each in self.api.threads.values() if not each.is_set_back)
        ended = (request for thread in threads for request in thread.ended)
        return sum(not (request.error or "cancel" in request.notes) for request in ended)

    async def _gather_evidence(self):
        for process in self.cluster.processes:
            if process.poll() is not None and not getattr(process, "was_killed", False):
                self.evidence.surprises.append(f"{process.args} exited with {process.returncode}")
        unread = iter(self.clients)

        async def read_back():
            for client in unread:
                try:
                    await asyncio.wait_for(client.read_back(), SECONDS_TO_FINISH)
                except Surprise as surprise:
                    client.thread.fault = str(surprise)

        await asyncio.gather(*(read_back() for _ in range(4)))
        threads = {client.thread.id: client.thread for client in self.clients}
        for charge in await charges_at(self.providers):
            threads[charge["booking_id"].partition("/")[0]].charges.append(charge)
        self.evidence.threads = list(threads.values())


async def _play_out(client, workload):
    with _noting_surprise(client.thread):
        await client.create_thread()
        await workload.play(client)
        client.thread.is_played_out = True


@contextlib.contextmanager
def _noting_surprise(thread):
    try:
        yield
    except Surprise as surprise:
        thread.surprises.append(str(surprise))
