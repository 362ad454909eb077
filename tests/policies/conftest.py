import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from consistency.base import payloads
from tests.policies import office
from tests.support.browser import Operator, settled
from tests.support.cluster import GRAPHS, Cluster
from tests.support.waiting import wait_for

ACTIONS = """
SELECT action.* FROM consistency_pendingaction AS action
JOIN consistency_thread AS thread ON thread.id = action.thread_id
WHERE thread.thread_id = %s AND action.status = 'pending' ORDER BY action.id
"""
AUDIT = """
SELECT actor, event, data FROM consistency_auditentry AS entry
JOIN consistency_auditdetail ON entry_id = entry.id WHERE thread_id = %s ORDER BY entry.id
"""


@pytest.fixture(scope="package")
def cluster(servers, tmp_path_factory):
    cluster = Cluster(servers, tmp_path_factory.mktemp("policies"), GRAPHS / "policies.json")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, office.set_up, (cluster.env,)) as pool, cluster:
        cluster.office = lambda function, *args: pool.submit(function, *args).result()
        yield cluster


@pytest.fixture(scope="package")
def admin(cluster):
    return Operator(cluster)


@pytest.fixture
def rule(cluster):
    """Adds rules, which last for the test."""
    added = []

    def add(graph, **fields):
        added.append(cluster.office(office.add_rule, {"graph_id": graph, **fields}))
        return added[-1]

    yield add
    for each in added:
        cluster.office(office.delete_rule, each)


@pytest.fixture
def thread_of(cluster):
    return lambda graph: Thread(cluster, graph)


@pytest.fixture
def start(thread_of):
    def start(graph, **values):
        thread = thread_of(graph)
        usual = {} if values.keys() & {"messages", "done"} else {"amount": 5}
        thread.run(input=usual | values).raise_for_status()
        return thread

    return start


class Thread:
    """Its client's key has every scope."""

    def __init__(self, cluster, graph):
        self.cluster, self.graph, self.id = cluster, graph, cluster.new_thread()

    def post(self, path, key=None, **body):
        headers = {"x-api-key": key} if key else {}
        return self.cluster.http.post(f"/threads/{self.id}{path}", json=body, headers=headers)

    def run(self, **body):
        return self.post("/runs/wait", **{"assistant_id": self.graph, **body})

    def queue(self, **body):
        return self.post("/runs", **{"assistant_id": self.graph, **body})

    def resume(self, answer, name=None, **body):
        return self.run(command={"resume": {self.action(name).interrupt_id: answer}}, **body)

    def cancel(self, action="interrupt"):
        """Cancel the newest run."""
        run = self.cluster.sdk.runs.list(self.id)[0]["run_id"]
        self.post(f"/runs/{run}/cancel?wait=true&action={action}").raise_for_status()

    def waiting(self):
        return self.cluster.sql(ACTIONS, self.id)

    def action(self, name=None):
        (action,) = [each for each in self.waiting() if name in (None, each.name)]
        return action

    def page(self):
        return f"/admin/inbox/{self.action().id}/"

    def asked(self):
        return payloads.load(self.action().question)["value"]

    def approve(self, who="ann", *groups, name=None, **options):
        """Return how many more approvals are needed."""
        action = self.action(name)
        options.setdefault("revision", action.revision)
        return self.cluster.office(office.decide, "approve", action.id, who, groups, options)

    def reject(self, who="ann", *groups, name=None):
        self.cluster.office(office.decide, "reject", self.action(name).id, who, groups, {})

    def values(self):
        return settled(self.cluster, self.id)

    def done(self):
        return self.values()["done"]

    def ending(self):
        """The result of the newest run, which may have failed."""
        runs = self.cluster.sdk.runs
        run = runs.list(self.id)[0]["run_id"]
        return self.cluster.http.get(f"/threads/{self.id}/runs/{run}/join").json()

    def reaches(self, node):
        state = self.cluster.sdk.threads.get_state
        wait_for(lambda: state(self.id)["next"] == [node], what=f"the graph is at {node}")

    def audit(self):
        rows = self.cluster.sql(AUDIT, self.id)
        return [(row.actor, row.event, json.loads(payloads.load(row.data))) for row in rows]

    def age(self, seconds):
        """As if the thread's actions had been opened so much earlier."""
        self.cluster.sql(
            """UPDATE consistency_pendingaction SET created_at = created_at - span,
                expires_at = expires_at - span, review_at = review_at - span
            FROM make_interval(secs => %s) AS span WHERE id = ANY(%s)""",
            *(seconds, [action.id for action in self.waiting()]),
        )
