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
from tests.chaos.evidence import Evidence, Thread
from tests.chaos.faults import LANES, Faults, wanted_faults
from tests.chaos.nodes import PROVIDERS
from tests.chaos.settler import Settler, charges_at
from tests.chaos.workloads import workloads
from tests.support.cluster import Cluster
from tests.support.servers import Servers

HERE = Path(__file__).parent
# After the last fault, a client that is still waiting this much later is stuck.
SECONDS_TO_FINISH = 120


def run(options, folder):
    evidence = Evidence(options.seed, options.runs, wanted_faults(options.runs))
    with contextlib.ExitStack() as stack:
        providers = {name: stack.enter_context(provider(name, folder)) for name in PROVIDERS}
        env = {f"CHAOS_{name.upper()}": url for name, url in providers.items()}
        env["CHAOS_STEPS"] = tempfile.mkdtemp(prefix="steps-", dir=folder)
        env["CHAOS_WITHOUT_FENCE"] = "1" if options.without_fence else ""
        servers = stack.enter_context(Servers(folder))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))  # A cluster prints its log.
        cluster = Cluster(servers, folder, config(folder), webs=2, workers=options.workers, env=env)
        stack.enter_context(cluster)
        asyncio.run(Experiment(options, cluster, providers, evidence).run())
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
    def __init__(self, options, cluster, providers, evidence):
        self.options, self.cluster, self.providers = options, cluster, providers
        self.evidence = evidence
        self.api = Api([web.url for web in cluster.webs], Desk(cluster, providers))
        self.clients = []
        self.has_enough = False

    async def run(self):
        evidence, started_at = self.evidence, time.monotonic()
        async with self.api.connected(self.cluster.api_key), asyncio.TaskGroup() as tasks:
            settling = tasks.create_task(Settler(self.cluster, self.providers, evidence).work())
            turns = enumerate(itertools.cycle(workloads().items()))
            players = [tasks.create_task(self._play(turns)) for _ in range(self.options.threads)]
            await self._strike()
            self.has_enough = True
            await asyncio.wait(players, timeout=SECONDS_TO_FINISH)
            for task in (*players, settling):
                task.cancel()
            evidence.seconds = time.monotonic() - started_at
            await self._gather_evidence()

    async def _play(self, turns):
        while not self.has_enough:
            number, (name, workload) = next(turns)
            thread = Thread(f"{name}-{number}", name)
            client = Client(self.api, thread, random.Random(f"{self.options.seed}/{number}"))
            self.clients.append(client)
            with _noting_surprise(thread):
                await client.create_thread()
                await workload.play(client)
                thread.is_played_out = True

    async def _strike(self):
        """Return when every fault has struck and enough runs have completed, or time is up."""
        faults = Faults(self.cluster, self.providers, self.api, self.evidence)
        pool = ThreadPoolExecutor(len(LANES))
        lanes = [asyncio.wrap_future(pool.submit(faults.strike, lane)) for lane in LANES]
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.options.seconds):
                    await asyncio.gather(*lanes)
                    while self.api.runs_completed < self.options.runs:
                        await asyncio.sleep(0.1)
        finally:
            faults.is_over.set()
            await asyncio.to_thread(pool.shutdown)  # Each lane first mends what it has broken.

    async def _gather_evidence(self):
        for process in self.cluster.processes:
            if process.poll() is not None and not getattr(process, "was_killed", False):
                self.evidence.surprises.append(f"{process.args} exited with {process.returncode}")
        unread = iter(self.clients)

        async def read_back():
            for client in unread:
                with _noting_surprise(client.thread):
                    await asyncio.wait_for(client.read_back(), SECONDS_TO_FINISH)

        await asyncio.gather(*(read_back() for _ in range(4)))
        threads = {client.thread.id: client.thread for client in self.clients}
        for charge in await charges_at(self.providers):
            threads[charge["booking_id"].partition("/")[0]].charges.append(charge)
        self.evidence.threads = list(threads.values())


@contextlib.contextmanager
def _noting_surprise(thread):
    try:
        yield
    except Surprise as surprise:
        thread.surprises.append(str(surprise))
