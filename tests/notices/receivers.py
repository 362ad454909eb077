"""A webhook receiver and a mail server, on loopback."""

import email.policy
import json
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from aiosmtpd.controller import Controller

from portal.stack.ports import free_port

HANG = object()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        reply = self.server.replies.pop(0) if self.server.replies else 204
        seen = {"path": self.path, "headers": dict(self.headers), "body": body}
        self.server.posts.append(SimpleNamespace(**seen, json=json.loads(body)))
        if reply is HANG:
            self.server.released.wait()
            reply = 500
        status, headers = reply if isinstance(reply, tuple) else (reply, {})
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def receiving(tls=None):
    """It gives its `replies` in turn, and then 204."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.replies, server.released = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()


def certified(name, folder):
    """TLS contexts for a server of this name, and for a client that trusts it."""
    certificate, key = folder / "certificate", folder / "key"
    command = f"openssl req -x509 -newkey ed25519 -nodes -subj /CN={name}".split()
    command += ["-addext", f"subjectAltName=DNS:{name}", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(certificate, key)
    return server, ssl.create_default_context(cafile=certificate)


class Mailbox:
    def __init__(self):
        self.messages = []
        self.server = Controller(self, hostname="127.0.0.1", port=free_port(), ready_timeout=30)

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("nobody@"):
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.messages.append(
            email.message_from_bytes(envelope.content, policy=email.policy.default)
        )
        return "250 OK"
