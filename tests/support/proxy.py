"""A TCP proxy on loopback that can drop traffic without telling either side."""

import asyncio
import contextlib
from urllib.parse import urlsplit

from consistency.base.connections.loops import LoopThread


def with_port(url, port):
    parts = urlsplit(url)
    return parts._replace(netloc=f"{parts.netloc.rpartition(':')[0]}:{port}").geturl()


class Proxy:
    """`url` is a test server's. A connection that has lost bytes stays silent for ever.

    `rewrite` changes what passes, to make a server look like another version.
    """

    def __init__(self, url, rewrite=bytes):
        self._target, self._rewrite = url, rewrite
        self.is_dropping = False
        self.dropped = 0
        self._thread = LoopThread("proxy")
        self._writers = set()

    def __enter__(self):
        self._server = self._thread.submit(self._listen()).result()
        self.url = with_port(self._target, self._server.sockets[0].getsockname()[1])
        return self

    def __exit__(self, *_):
        for each in (self._server, *self._writers):
            self._thread.loop.call_soon_threadsafe(each.close)

    def point_at(self, url):
        """New connections go there."""
        self._target = url

    def cut(self):
        """Break every open connection, so that both sides notice."""
        for writer in [*self._writers]:
            self._thread.loop.call_soon_threadsafe(writer.transport.abort)

    async def _listen(self):
        return await asyncio.start_server(self._connect, "127.0.0.1", 0)

    async def _connect(self, client_reader, client):
        with contextlib.closing(client), contextlib.suppress(OSError):
            reader, server = await asyncio.open_connection("127.0.0.1", urlsplit(self._target).port)
            has_lost = asyncio.Event()
            await asyncio.gather(
                self._pipe(client_reader, server, has_lost), self._pipe(reader, client, has_lost)
            )

    async def _pipe(self, reader, writer, has_lost):
        self._writers.add(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError, RuntimeError):
            while data := await reader.read(65536):
                if self.is_dropping or has_lost.is_set():
                    has_lost.set()
                    self.dropped += len(data)
                else:
                    writer.write(self._rewrite(data))
        self._writers.discard(writer)
