"""Two operators who decide actions in the admin."""

import asyncio
import contextlib

import httpx
import psycopg

from tests.chaos.client import Surprise
from tests.chaos.settler import charges_at
from tests.support.browser import Operator

PERMISSIONS = "view_pendingaction", "decide_pendingaction"
PAUSE = 0.25
# The second is for an action after which the thread has made another such call.
LISTED = "Approved and not carried out", "Approved and perhaps carried out"


class Desk:
    def __init__(self, cluster, providers):
        self.providers = providers
        self.operators = {
            name: Operator.with_permissions(cluster, name, *PERMISSIONS) for name in ("ann", "bob")
        }
        for operator in self.operators.values():
            operator.http.follow_redirects = False

    async def waiting_action(self, thread):
        while True:
            with contextlib.suppress(psycopg.OperationalError):
                actions = await asyncio.to_thread(self.operators["ann"].waiting, thread)
                if len(actions) != 1:
                    raise Surprise(f"the paused thread has {len(actions)} actions in the inbox")
                return actions[0]
            await asyncio.sleep(PAUSE)

    async def vote(self, action, name, verdict):
        """409 is for a repeat, which a lost reply makes, and for an action already decided."""
        while True:
            with contextlib.suppress(httpx.TransportError):
                post = self.operators[name].post
                reply = await asyncio.to_thread(post, action.path, verdict=verdict)
                if reply.is_redirect or reply.status_code == 409:
                    return
                if reply.status_code != 503:
                    raise Surprise(f"POST {action.path} got {reply.status_code}")
            await asyncio.sleep(PAUSE)

    async def is_unfinished(self, action):
        path = f"/admin/unfinished/{action.id}/"
        while True:
            with contextlib.suppress(httpx.TransportError):
                reply = await asyncio.to_thread(self.operators["ann"].http.get, path)
                if reply.is_success:
                    return any(heading in reply.text for heading in LISTED)
                if reply.status_code != 503:
                    raise Surprise(f"GET {path} got {reply.status_code}")
            await asyncio.sleep(PAUSE)

    async def has_charged(self, op):
        return any(each["booking_id"] == op for each in await charges_at(self.providers))
