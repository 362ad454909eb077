"""One deployment under the stopwatch."""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.browser import Operator
from tests.support.waiting import wait_for

CONFIG = Path(__file__).with_name("langgraph.json")
# For a request that an operator or a client waits on. Work in bulk has none.
LIMIT_MS = 300
MOST_GROWTH = 2
DUE_RUNS = "SELECT 1 FROM consistency_run WHERE finished_at IS NULL AND due_at < now() LIMIT 1"


@dataclass(frozen=True)
class Timing:
    ms: float
    is_slow: bool = False
    # It may take at most MOST_GROWTH times as long on the large database as on the small one.
    must_stay_flat: bool = False

    def has_outgrown(self, small):
        return self.must_stay_flat and self.ms > MOST_GROWTH * small.ms


def fits(answer, expected):
    """A dict may have further keys, and a function is asked."""
    if callable(expected):
        return bool(expected(answer))
    if isinstance(expected, dict) and isinstance(answer, dict):
        return all(key in answer and fits(answer[key], each) for key, each in expected.items())
    return answer == expected


def assert_all_timed(wanted, timed):
    assert not (missing := set(wanted) - set(timed)), f"Not timed: {sorted(missing)}"


def length(number):
    return lambda answer: len(answer) == number


def having(text):
    return lambda answer: text in answer


class Site:
    def __init__(self, cluster, sandbox, threads):
        self.cluster, self.sandbox, self.threads = cluster, sandbox, threads
        self.sdk, self.operator = cluster.sdk, Operator(cluster)
        # The ids of the threads that really ran.
        self.real = {}
        self.timings = {}

    def time(self, name, act, expected, *, given=dict, repeats=3, limit=LIMIT_MS):
        """`given` makes the arguments for each `act`, off the clock. Every answer is checked."""
        assert name not in self.timings, name
        times = []
        for _ in range(repeats):
            arguments = given()
            began = time.perf_counter()
            answer = act(**arguments)
            times.append((time.perf_counter() - began) * 1000)
            assert fits(answer, expected), f"{name} answered {str(answer)[-2000:]}"
        median = statistics.median(times)
        self.timings[name] = Timing(median, limit is not None and median > limit)
        return answer

    def run(self, graph, given, thread=None):
        """Return the thread, once the run has ended."""
        thread = thread or self.cluster.new_thread()
        body = {"assistant_id": graph, "input": given, "config": {"recursion_limit": 10**6}}
        path = f"/threads/{thread}/runs/wait"
        self.cluster.http.post(path, json=body, timeout=900).raise_for_status()
        return thread

    def ids_of(self, thread):
        """How the API and the admin name a thread, its last run and its last step but one."""
        (row,) = self.cluster.sql(
            """SELECT thread.thread_id, thread.id AS thread_key, run_id::text, run.id AS run_key,
                (SELECT max(parent_id) FROM consistency_checkpoint WHERE thread_id = thread.id)
                    AS checkpoint_id
            FROM consistency_thread AS thread JOIN consistency_run AS run ON run.id = last_run
            WHERE thread.client_id = 1 AND thread.thread_id = %s""",
            thread,
        )
        return row._asdict()

    def value(self, statement, *params):
        return self.cluster.sql(statement, *params)[0][0]

    def wait_until_quiet(self):
        wait_for(lambda: not self.cluster.sql(DUE_RUNS), 300, "the queue is empty")
