"""Uvicorn's fast HTTP parser, with the limit on headers that it lacks."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

LONGEST_HEAD = 64 * 1024


class BoundedProtocol(HttpToolsProtocol):
    """Headers are read before any key is checked, so anyone could fill the memory with them."""

    # Bytes received since the last piece of a body or end of a request. Trailers count too.
    _head_size = 0

    def data_received(self, data: bytes) -> None:
        # Check before adding, because this piece may be mostly body.
        if self._head_size > LONGEST_HEAD:
            self.send_400_response("The request's URL and headers are too long.")
            return
        self._head_size += len(data)
        super().data_received(data)

    def on_body(self, body: bytes) -> None:
        self._head_size = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_size = 0
        super().on_message_complete()
