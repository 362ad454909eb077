"""Threads of `graphs/console.py`, brought to where an operator would meet them."""

import html
import re
from dataclasses import dataclass

from tests.support.waiting import wait_for

CARD = "4111-2222-3333-9876"
RUNS = "/admin/consistency/run/"


@dataclass
class Case:
    thread: str
    key: int
    run_id: str
    run_key: int

    @property
    def page(self):
        return f"/admin/consistency/thread/{self.key}/change/"


class Cases:
    def __init__(self, cluster, world):
        self.cluster, self.world = cluster, world

    def start(self, until, graph="support", order="A-1042", **options):
        """An order that begins with B needs approval."""
        said = [{"role": "user", "content": f"Order {order} came broken. My card is {CARD}."}]
        given = {"messages": said, "order": order, "card_number": CARD, "world": str(self.world)}
        thread = self.cluster.new_thread()
        run_id = self.cluster.sdk.runs.create(thread, graph, input=given, **options)["run_id"]
        ((key, run_key),) = self.cluster.sql(
            "SELECT thread_id, id FROM consistency_run WHERE run_id = %s", run_id
        )
        case = Case(thread, key, run_id, run_key)
        self.wait(case, until)
        return case

    def failed(self, **options):
        (self.world / "down").touch()
        return self.start("error", **options)

    def mend(self):
        (self.world / "down").unlink()

    def wait(self, case, status):
        wait_for(lambda: self.cluster.sdk.threads.get(case.thread)["status"] == status)

    def values(self, case):
        return self.cluster.sdk.threads.get_state(case.thread)["values"]

    def refunds(self):
        return (self.world / "refunds").read_text().split()

    def checkpoint_before(self, case, node):
        history = self.cluster.sdk.threads.get_history(case.thread, limit=50)
        return next(each["checkpoint_id"] for each in history if each["next"] == [node])

    def audited(self, case):
        query = "SELECT actor, event FROM consistency_auditentry WHERE thread_id = %s ORDER BY id"
        return [tuple(row) for row in self.cluster.sql(query, case.thread)]


def field_in(reply, name):
    return html.unescape(re.search(rf'name="{name}" value="([^"]*)"', reply.text)[1])
