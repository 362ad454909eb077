"""An operator who settles unknown outcomes in the admin, by what the providers recorded."""

import asyncio
import contextlib
import json
from collections import Counter, defaultdict

import httpx
import psutil
import psycopg

from tests.chaos.nodes import http
from tests.support.browser import Operator

UNKNOWN = "SELECT id, provider_key, sender FROM consistency_effect WHERE status = 'unknown'"
EXISTS = "SELECT 1 FROM consistency_effect WHERE id = %s"
PAUSE = 0.25
# A frozen worker may yet send its call when it wakes. So "it did not happen" is the truth only once
# every worker has been seen awake or dead this many times since the outcome became unknown.
LOOKS = 16


async def charges_at(providers, **query):
    return [
        {**charge, "provider": name}
        for name, url in providers.items()
        for charge in (await http.get(f"{url}/charges", params=query)).json()
    ]


class Settler:
    def __init__(self, cluster, providers, evidence):
        self.cluster, self.providers, self.evidence = cluster, providers, evidence
        self.operator = Operator(cluster)
        self.operator.http.follow_redirects = False
        self._looks = defaultdict(Counter)

    async def work(self):
        while True:
            await asyncio.sleep(PAUSE)
            with contextlib.suppress(psycopg.OperationalError, httpx.TransportError):
                for effect in await asyncio.to_thread(self.cluster.sql, UNKNOWN):
                    await self._look_into(effect)

    async def _look_into(self, effect):
        looks = self._looks[effect.sender]
        looks.update({each.pid: int(not _is_frozen(each)) for each in self.cluster.workers})
        if charges := await charges_at(self.providers, idempotency_key=str(effect.provider_key)):
            result = {"receipts": ["{provider}:{id}".format(**charges[0])]}
            await self._settle(effect, verdict="done", answer=json.dumps(result))
        elif min(looks.values()) >= LOOKS:
            await self._settle(effect, verdict="not_done")

    async def _settle(self, effect, **form):
        path, seen = f"/admin/effects/{effect.id}/", str(effect.sender)
        reply = await asyncio.to_thread(self.operator.post, path, seen_try=seen, **form)
        if reply.is_redirect:
            self.evidence.verdicts.append(form["verdict"] == "done")
        elif reply.status_code == 404 and not self.cluster.sql(EXISTS, effect.id):
            pass  # A failover or a restore has lost it since it was read.
        elif reply.status_code not in (409, 503):
            self.evidence.surprises.append(f"POST {path} got {reply.status_code}")


def _is_frozen(worker):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED
    return False
