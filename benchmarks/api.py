"""A lean client for any server that speaks the LangGraph protocol."""

import json

import aiohttp


class WrongResult(Exception):
    pass


def check(ok, what):
    if not ok:
        raise WrongResult(str(what)[:400])


class Api:
    def __init__(self, url, key):
        self.session = aiohttp.ClientSession(
            url,
            headers={"x-api-key": key},
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            read_bufsize=2**24,
        )

    async def call(self, method, path, body=None):
        async with self.session.request(method, path, json=body) as response:
            raw = await response.read()
            check(response.status == 200, (path, response.status, raw))
            return json.loads(raw)

    async def thread(self, **metadata):
        return (await self.call("POST", "/threads", {"metadata": metadata}))["thread_id"]

    async def events(self, thread, graph, mode, **body):
        """The data of each event of that mode."""
        body = {"assistant_id": graph, "stream_mode": [mode], **body}
        async with self.session.post(f"/threads/{thread}/runs/stream", json=body) as response:
            check(response.status == 200, ("stream", response.status))
            event, data = None, []
            async for line in response.content:
                line = line.rstrip(b"\r\n")
                if line.startswith(b"event:"):
                    event = line[6:].strip().decode()
                elif line.startswith(b"data:"):
                    data.append(line[5:])
                elif not line and event:
                    check(event != "error", data)
                    if event == mode.removesuffix("-tuple"):
                        yield json.loads(b"\n".join(data))
                    event, data = None, []

    async def run(self, thread, graph, **body):
        """Run to the end or to a question, and return the final values."""
        values = {}
        async for data in self.events(thread, graph, "values", **body):
            values.update(data)
        return values
