"""A well-behaved API client, which writes down what it asks and what it is told."""

import asyncio
import contextlib
import json
from collections import Counter
from typing import Any, NamedTuple

import aiohttp

from tests.chaos.evidence import Request

# One reply in this many is thrown away unread, so that the request is sent again.
DROPPED_REPLIES = 20


class Reply(NamedTuple):
    status: int
    headers: Any
    body: Any


class Surprise(Exception):
    """A reply that a correct server would not give."""


class Api:
    """The web processes, as if behind a load balancer."""

    def __init__(self, urls, desk):
        self.urls, self.desk = urls, desk
        self.session = None
        self.open_requests = Counter()
        self.runs_completed = 0
        self.is_upgraded = True
        # By id, all so far, and those that a client is using.
        self.threads, self.in_use = {}, set()
        self.is_losing_commits, self.losses = False, 0

    @contextlib.contextmanager
    def losing_commits(self):
        """What is committed inside may be lost by its end."""
        self.is_losing_commits, self.losses = True, self.losses + 1
        for name in [*self.in_use]:
            self.threads[name].is_set_back = True
        try:
            yield
        finally:
            self.is_losing_commits = False

    @contextlib.asynccontextmanager
    async def connected(self, api_key):
        async with aiohttp.ClientSession(
            headers={"x-api-key": api_key},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_read=60),
        ) as self.session:
            yield


class Client:
    """Acts on one thread, and keeps its history in `thread`."""

    def __init__(self, api, thread, random):
        self.api, self.thread, self.random = api, thread, random

    async def create_thread(self):
        body, key = {"thread_id": self.thread.id}, {"Idempotency-Key": self.thread.id}
        await self._send("POST", "/threads", body, key)

    async def call(self, method, path, body=None, *, allow=()):
        """`path` is below the thread's own. Any refusal that is not in `allow` is a violation."""
        return await self._send(method, f"/threads/{self.thread.id}{path}", body, allow=allow)

    async def turn(self, values=None, **options):
        """Run the graph on new input."""
        return await self.run({"input": {"op": self._next_op(), **(values or {})}}, **options)

    async def run(self, body, *, if_match=None, meanwhile=None, allow=(), **notes):
        """Start a run in any of the three ways, and return its `Request` once it has ended.

        `meanwhile` is awaited with the request once it is accepted. `notes` are for the checker.
        """
        way = "" if meanwhile else self.random.choice(["", "/wait", "/stream"])
        request = Request(self._next_op(), body, notes | {"way": way})
        self.thread.requests.append(request)
        reply = await self._send(
            "POST",
            f"/threads/{self.thread.id}/runs{way}",
            self._body_of(request),
            {"Idempotency-Key": request.op, **({"If-Match": if_match} if if_match else {})},
            allow=[412] if if_match else allow,
            request=request,
        )
        if reply.status != 200:
            request.refusal = reply.status
            return request
        if meanwhile:
            await meanwhile(request)
        result = _result_of_stream(reply.body) if way == "/stream" else reply.body if way else None
        if result is None:
            gone = [404] if request.notes.get("cancel") == "rollback" else []
            joined = await self.call("GET", f"/runs/{request.run_id}/join", allow=gone)
            result = joined.body if joined.status == 200 else {}
        request.result = result
        self.api.runs_completed += not (request.error or meanwhile)
        return request

    async def send_again(self, request):
        """409: an unknown outcome has yet to be settled."""
        path, request.run_id = f"/threads/{self.thread.id}/runs{request.notes['way']}", None
        body, key = self._body_of(request), {"Idempotency-Key": request.op}
        while not request.run_id:
            await self._send("POST", path, body, key, allow=[409], request=request)
            await asyncio.sleep(0.2)

    async def until_at_rest(self):
        while (reply := await self.call("GET", "", allow=[404])).status != 404:
            if reply.body["status"] != "busy":
                return
            await asyncio.sleep(0.5)

    async def until_settled(self):
        """Wait for the operator, and for the run that carries on after the verdict."""
        while (await self.call("GET", "")).body["status"] in ("error", "busy"):
            await asyncio.sleep(0.5)

    async def read_back(self):
        """Note what the API says about the thread now."""
        thread = self.thread
        reply = await self.call("GET", "", allow=[404] if thread.is_set_back else [])
        if reply.status == 404:
            return
        shown = reply.body
        await self.call("GET", "/state")
        thread.status, thread.values = shown["status"], shown["values"] or {}
        thread.runs = [
            {"run_id": run["run_id"], "status": run["status"], "op": run["metadata"].get("op")}
            for run in (await self.call("GET", "/runs?limit=1000")).body
        ]
        namespaces = [""]
        for ns in namespaces:
            query = {"limit": 1000, "checkpoint": {"checkpoint_ns": ns}}
            for state in (await self.call("POST", "/history", query)).body:
                link = {"id": state["checkpoint_id"], "parent": state["parent_checkpoint_id"]}
                thread.checkpoints.append({"ns": ns, **link})
                inner = {
                    t["checkpoint"]["checkpoint_ns"] for t in state["tasks"] if t["checkpoint"]
                }
                namespaces += inner.difference(namespaces)

    def _body_of(self, request):
        own = {"assistant_id": self.thread.workload, "metadata": {"op": request.op}}
        return own | request.body

    def _next_op(self):
        return f"{self.thread.id}/{len(self.thread.requests)}"

    async def _send(self, method, path, body, headers=None, *, allow=(), request=None):
        """Try until there is a whole reply that is not a 503."""
        while True:
            url = self.random.choice(self.api.urls)
            self.api.open_requests[url] += 1
            try:
                async with self.api.session.request(
                    method, url + path, json=body, headers=headers
                ) as reply:
                    if request and reply.status == 200:
                        _note_acceptance(request, reply.headers)
                        if not self.random.randrange(DROPPED_REPLIES):
                            continue
                    text = await reply.text()
                if reply.ok or reply.status in allow:
                    is_json = text and reply.content_type == "application/json"
                    return Reply(reply.status, reply.headers, json.loads(text) if is_json else text)
                if reply.status != 503:
                    raise Surprise(f"{method} {path} got {reply.status}: {text[:200]}")
            except (aiohttp.ClientError, TimeoutError):
                pass
            finally:
                self.api.open_requests[url] -= 1
            await asyncio.sleep(self.random.uniform(0.1, 0.5))


def _note_acceptance(request, headers):
    run_id = headers["Content-Location"].rpartition("/")[2]
    if request.run_id not in (None, run_id):
        raise Surprise(f"{request.op} was accepted as {request.run_id}, and again as {run_id}")
    request.run_id = run_id


def _result_of_stream(text):
    """None if the stream does not show it."""
    events = {}
    for frame in text.split("\n\n"):
        fields = dict(line.split(": ", 1) for line in frame.splitlines())
        if "event" in fields:
            events[fields["event"]] = json.loads(fields["data"])
    if "end" not in events or "gap" in events:
        return None
    return {"__error__": events["error"]} if "error" in events else events.get("values")
