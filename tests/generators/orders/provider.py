"""A payment provider that acts on every call, and the faults that a seed sets for the next run.

The test and the worker share it through files, so it costs neither a process nor a request.
"""

import asyncio
import json
import os
from pathlib import Path
from typing import NamedTuple

FOLDER = "ORDERS_FOLDER"


class Payment(NamedTuple):
    order: str
    cents: int

    @property
    def receipt(self):
        return f"paid {self.order} {self.cents}"

    @classmethod
    def on(cls, receipt):
        _, order, cents = receipt.split()
        return cls(order, int(cents))


class Event(NamedTuple):
    """`what` is "paid", "receipt" (the graph has gone on with one), "end", or a fault's name."""

    what: str
    receipt: str = ""
    key: str = ""


class Provider:
    """Its dealings with one thread."""

    def __init__(self, thread, folder=None):
        base = Path(folder or os.environ[FOLDER]) / thread
        self.journal, self.fault = base.with_suffix(".journal"), base.with_suffix(".fault")
        self.held, self.version_2 = base.with_suffix(".held"), base.with_suffix(".deployed")

    def note(self, *event):
        with self.journal.open("a") as journal:
            journal.write(json.dumps(event) + "\n")

    def events(self):
        lines = self.journal.read_text().split("\n")[:-1] if self.journal.exists() else []
        return [Event(*json.loads(line)) for line in lines]

    def strikes(self, fault):
        """Each fault that is set strikes once."""
        if is_set := self.fault.exists() and self.fault.read_text() == fault:
            self.fault.unlink()
            self.note(fault)
        return is_set

    async def pay(self, payment, key):
        """False if it declines."""
        if self.strikes("decline"):
            return False
        if self.strikes("lose request"):
            raise ConnectionError
        self.note("paid", payment.receipt, key)
        if self.strikes("lose reply"):
            raise ConnectionError
        if self.strikes("hold reply"):
            self.held.touch()
            while self.held.exists():
                await asyncio.sleep(0.05)
        return True
