"""A pretend hotel, payment and messaging provider that records what it is asked to do.

Run it as `python server.py --port 8100 --data sandbox.db`. It needs only the standard library.
"""

import argparse
import contextlib
import json
import sqlite3
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

Reply = tuple[int, Any]

HOTELS = [
    {"name": name, "city": city, "nightly_cents": cents, "currency": currency}
    for name, city, cents, currency in [
        ("Sandbox Riverside", "Lisbon", 8900, "EUR"),
        ("Sandbox Palace", "Lisbon", 21000, "EUR"),
        ("Sandbox Garden", "Paris", 14500, "EUR"),
        ("Sandbox Central", "Berlin", 9900, "EUR"),
        ("Sandbox Park", "London", 16000, "GBP"),
        ("Sandbox Tower", "New York", 24900, "USD"),
    ]
]
# The fields that each write needs. Any others are kept as they are.
WRITES: dict[str, dict[str, Any]] = {
    "/bookings": {"hotel": str, "guest": str, "nights": int},
    "/charges": {"booking_id": str, "amount_cents": int, "currency": str},
    "/refunds": {"charge_id": str, "amount_cents": int, "currency": str},
    "/emails": {"to": str, "subject": str, "text": str},
    "/chat": {"to": str, "text": str},
}
NO_FAULTS: dict[str, Any] = {"refuse": 0, "lose_replies": 0, "delay": 0.0, "honour_keys": True}
ERRORS_ARE_KEPT = 24 * 3600
# Bookings and charges are read from `calls`, so they cannot disagree with the call log.
SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS calls (
        number INTEGER PRIMARY KEY, path TEXT, key TEXT, body TEXT, outcome TEXT
    );
    CREATE INDEX IF NOT EXISTS calls_by_key ON calls (key);
    CREATE TABLE IF NOT EXISTS errors (
        path TEXT, key TEXT, status INTEGER, message TEXT, at REAL, PRIMARY KEY (path, key)
    );
"""


class Provider:
    """The call log and the faults. Hold `lock` to use either, so that racing repeats act once."""

    def __init__(self, data: str) -> None:
        self.lock = threading.Lock()
        self.faults = {path: dict(NO_FAULTS) for path in WRITES}
        self.database = sqlite3.connect(data, check_same_thread=False, isolation_level=None)
        self.database.executescript(SCHEMA)

    def calls(self, key: str | None) -> list[dict[str, Any]]:
        where, values = ("WHERE key = ?", [key]) if key else ("", [])
        rows = self.database.execute(f"SELECT * FROM calls {where} ORDER BY number", values)
        return [
            {"number": n, "path": p, "idempotency_key": k, "body": json.loads(b), "outcome": o}
            for n, p, k, b, o in rows
        ]

    def acted(self, path: str, key: str | None) -> list[dict[str, Any]]:
        return [c for c in self.calls(key) if c["path"] == path and c["outcome"] == "acted"]

    def refundable(self, charge_id: str | None) -> dict[str, Any] | None:
        """The charge, with what is left of it after its refunds."""
        refunds = [call["body"] for call in self.acted("/refunds", None)]
        refunded = sum(each["amount_cents"] for each in refunds if each["charge_id"] == charge_id)
        for charge in map(receipt, self.acted("/charges", None)):
            if charge["id"] == charge_id:
                return {**charge, "refundable_cents": charge["amount_cents"] - refunded}
        return None

    def write(self, path: str, key: str | None, body: Any) -> Reply:
        honoured = key if self.faults[path]["honour_keys"] else None
        if stored := self._stored_error(path, honoured):
            self._record(path, key, body, "refused")
            return stored
        earlier = self.acted(path, key) if honoured else []
        if self.faults[path]["refuse"]:
            self.faults[path]["refuse"] -= 1
            self._record(path, key, body, "refused")
            message = "The sandbox was told to refuse this call. Try again under a new key."
            return self._store_error(path, None if earlier else honoured, 503, message)
        if earlier and earlier[0]["body"] == body:
            self._record(path, key, body, "repeat")
            return 201, receipt(earlier[0])
        problem = "This key was used with another body." if earlier else check_write(path, body)
        if problem:
            self._record(path, key, body, "refused")
            return 422, {"error": problem}
        if path == "/refunds" and not covers(self.refundable(body["charge_id"]), body):
            self._record(path, key, body, "refused")
            message = "That much is not left of the charge, in that currency."
            return self._store_error(path, honoured, 409, message)
        number = self._record(path, key, body, "acted")
        return 201, receipt({"number": number, "path": path, "idempotency_key": key, "body": body})

    def set_faults(self, body: Any) -> Reply:
        if not isinstance(body, dict) or body.get("path") not in [None, *WRITES]:
            return 422, {"error": f"Send an object, whose path is one of {', '.join(WRITES)}."}
        changes = {name: value for name, value in body.items() if name != "path"}
        kinds: dict[str, list[type]] = {
            "refuse": [int],
            "lose_replies": [int],
            "delay": [int, float],
            "honour_keys": [bool],
        }
        for name, value in changes.items():
            if type(value) not in kinds.get(name, []) or not 0 <= value < 1e9:
                return 422, {"error": f"Bad fault {name}. The defaults are {NO_FAULTS}."}
        for path in [body["path"]] if body.get("path") else WRITES:
            self.faults[path] = {**self.faults[path], **changes}
        return 200, dict(self.faults)

    def next_fault(self, path: str) -> tuple[float, bool]:
        """How long to delay the next reply, and whether to lose it."""
        faults = self.faults[path]
        lose = faults["lose_replies"] > 0
        faults["lose_replies"] -= lose
        return faults["delay"], lose

    def _store_error(self, path: str, key: str | None, status: int, message: str) -> Reply:
        """As Stripe does: a key gets its first reply again, also if that was an error."""
        if key:
            error = (path, key, status, message, time.time())
            self.database.execute("REPLACE INTO errors VALUES (?,?,?,?,?)", error)
        return status, {"error": message}

    def _stored_error(self, path: str, key: str | None) -> Reply | None:
        query = "SELECT status, message FROM errors WHERE path = ? AND key = ? AND at > ?"
        row = self.database.execute(query, (path, key, time.time() - ERRORS_ARE_KEPT)).fetchone()
        return (row[0], {"error": row[1]}) if row else None

    def _record(self, path: str, key: str | None, body: Any, outcome: str) -> int | None:
        values = (path, key, json.dumps(body), outcome)
        return self.database.execute("INSERT INTO calls VALUES (NULL,?,?,?,?)", values).lastrowid


def check_write(path: str, body: Any) -> str | None:
    for name, kind in WRITES[path].items():
        value: Any = body.get(name) if isinstance(body, dict) else None
        if type(value) is not kind or not value or (kind is int and value < 0):
            return f"{name} must be {'a positive whole number' if kind is int else 'some text'}."
    return None


def covers(charge: dict[str, Any] | None, refund: dict[str, Any]) -> bool:
    if charge is None or charge["currency"] != refund["currency"]:
        return False
    return bool(refund["amount_cents"] <= charge["refundable_cents"])


def receipt(call: dict[str, Any]) -> dict[str, Any]:
    identifier = f"{call['path'].strip('/').removesuffix('s')}-{call['number']}"
    return {**call["body"], "id": identifier, "idempotency_key": call["idempotency_key"]}


class Server(ThreadingHTTPServer):
    request_queue_size = 1024
    provider: Provider


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        with self.server.provider.lock:
            reply = self._read(url.path, dict(parse_qsl(url.query)))
        self._send(*reply)

    def do_POST(self) -> None:
        provider, path = self.server.provider, urlsplit(self.path).path
        try:
            body = json.loads(self.rfile.read(max(0, int(self.headers["Content-Length"] or 0))))
        except ValueError:
            body = None
        delay, lose = 0.0, False
        with provider.lock:
            if path in WRITES:
                reply = provider.write(path, self.headers["Idempotency-Key"], body)
                delay, lose = provider.next_fault(path)
            elif path == "/faults":
                reply = provider.set_faults(body)
            else:
                reply = 404, {"error": "No such path."}
        time.sleep(delay)
        if not lose:  # The connection closes after every request, answered or not.
            self._send(*reply)

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Stay quiet: `GET /calls` is the log."""

    def _read(self, path: str, query: dict[str, str]) -> Reply:
        provider, key = self.server.provider, query.get("idempotency_key")
        if path == "/ok":
            return 200, {"ok": True}
        if path == "/hotels":
            city = query.get("city", "").casefold()
            return 200, [hotel for hotel in HOTELS if city in ("", str(hotel["city"]).casefold())]
        if path == "/refundable":
            charge = provider.refundable(query.get("charge_id"))
            return (200, charge) if charge else (404, {"error": "No such charge."})
        if path == "/calls":
            return 200, provider.calls(key)
        if path in WRITES:
            return 200, [receipt(call) for call in provider.acted(path, key)]
        return 404, {"error": "No such path."}

    def _send(self, status: int, body: Any) -> None:
        content = json.dumps(body).encode()
        with contextlib.suppress(ConnectionError):  # The caller may have died waiting.
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True, help="0 picks a free port")
    parser.add_argument("--data", required=True, help="the SQLite file that keeps the record")
    options = parser.parse_args()
    try:
        server = Server(("127.0.0.1", options.port), Handler)
        server.provider = Provider(options.data)
    except (OSError, OverflowError, sqlite3.Error) as error:
        parser.exit(1, f"The sandbox cannot use port {options.port} and {options.data}: {error}\n")
    print(f"Sandbox provider at http://127.0.0.1:{server.server_port}", flush=True)
    with server, contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()


if __name__ == "__main__":
    main()
