"""Plays many seeds on one cluster, a step of each at a time.

Everything is done through the API and the admin's forms. To spare the pages that a person would
read first, the ids and questions that those show are taken from the database.
"""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import psycopg
from psycopg.rows import namedtuple_row

from consistency.records.question import Question
from tests.generators.orders.oracle import Violation
from tests.generators.orders.seed import Seed
from tests.support.browser import Operator, text_of
from tests.support.waiting import wait_for

AT_ONCE = 50
PERMISSIONS = "view_pendingaction", "decide_pendingaction", "view_effect", "settle_effect"
BUSY = "SELECT thread_id FROM consistency_thread WHERE thread_id = ANY(%s) AND status = 'busy'"
# A thread with two questions has two rows, of which the last counts.
VIEWS = """
SELECT thread.thread_id, thread.status, is_at_rest, run.run_id AS run, run.error_class AS error,
    run.status = 'error' AND NOT is_edit AS can_retry,
    action.id AS action, action.kind, interrupt_id, question,
    ARRAY(SELECT id FROM consistency_pendingaction WHERE thread_id = thread.id) AS actions,
    ARRAY(
        SELECT ARRAY[id::text, provider_key::text] FROM consistency_effect
        WHERE thread_id = thread.id AND status = 'unknown' ORDER BY id
    ) AS unknown,
    EXISTS (
        SELECT FROM consistency_run WHERE thread_id = thread.id AND status = 'pending'
    ) AS has_queue
FROM consistency_thread AS thread JOIN consistency_run AS run ON run.id = last_run
LEFT JOIN consistency_pendingaction AS action
    ON action.thread_id = thread.id AND action.status = 'pending'
WHERE thread.thread_id = ANY(%s) ORDER BY action.kind DESC
"""
CHECKPOINTS = """
SELECT checkpoint_id, source, row_number() OVER in_order AS step,
    lead(checkpoint_id) OVER in_order IS NULL AS is_latest
FROM consistency_checkpoint
WHERE thread_id = (SELECT id FROM consistency_thread WHERE thread_id = %s) AND ns = ''
WINDOW in_order AS (ORDER BY fence, checkpoint_id) ORDER BY step
"""


class Office:
    def __init__(self, cluster):
        self.cluster, self.folder = cluster, cluster.folder
        self.database = psycopg.connect(
            cluster.database_url, autocommit=True, row_factory=namedtuple_row
        )
        self.admin = httpx.Client(base_url=cluster.url, timeout=60)
        self.cookies = {
            name: dict(Operator.with_permissions(cluster, name, *PERMISSIONS).http.cookies)
            for name in ("ann", "bob")
        }
        self.covered, self.failures = Counter(), []

    def close(self):
        self.database.close()
        self.admin.close()

    def play(self, numbers):
        with ThreadPoolExecutor(8) as pool:
            for start in range(0, len(numbers), AT_ONCE):
                seeds = [Seed(number, self) for number in numbers[start : start + AT_ONCE]]
                playing = seeds
                while playing:
                    acted = pool.map(lambda seed: self._holds(seed, seed.act), playing)
                    playing = [seed for seed, is_ok in zip(playing, acted, strict=True) if is_ok]
                    playing = [seed for seed in self._judged(playing) if _goes_on(seed)]
                for seed in seeds:
                    self.covered += seed.covered

    def _judged(self, seeds):
        """Those whose step has broken no rule."""
        by_thread = {seed.thread: seed for seed in seeds}

        def have_settled():
            busy = self.database.execute(BUSY, [[*by_thread]])
            return all(by_thread[row.thread_id].provider.held.exists() for row in busy)

        wait_for(have_settled, 120, "every run has ended or is held")
        rows = self.database.execute(VIEWS, [[*by_thread]]).fetchall()
        listed = self._listed(min((each for row in rows for each in row.actions), default=1))
        views = {row.thread_id: _view(row, listed) for row in rows}
        return [seed for seed in seeds if self._holds(seed, seed.judge, views[seed.thread])]

    def _holds(self, seed, work, *arguments):
        try:
            work(*arguments)
        except Violation as violation:
            steps = "".join(f"\n  {number}. {step}" for number, step in enumerate(seed.log, 1))
            self.failures.append(f"Seed {seed.number}, {seed.design.name}: {violation}{steps}")
            print(self.failures[-1], flush=True)
            return False
        return True

    def _listed(self, first):
        listed, after = set(), [first - 1]
        while after:
            page = self._as("ann", "GET", f"/admin/unfinished/?after={after[0]}").raise_for_status()
            listed |= {*map(int, re.findall(r'href="/admin/unfinished/(\d+)/"', page.text))}
            after = [max(listed)] if listed and f"after={max(listed)}" in page.text else []
        return listed

    def checkpoints(self, thread):
        return self.database.execute(CHECKPOINTS, [thread]).fetchall()

    def api(self, method, path, body=None, expect=200):
        reply = self.cluster.http.request(method, path, json=body)
        if not (reply.is_success if expect == 200 else reply.status_code == expect):
            raise Violation(f"{method} {path} got {reply.status_code}: {reply.text}")

    def post(self, operator, path, form):
        token = {"csrfmiddlewaretoken": self.cookies[operator]["csrftoken"]}
        reply = self._as(operator, "POST", path, data=form | token)
        if not reply.is_redirect:
            raise Violation(f"POST {path} got {reply.status_code}: {text_of(reply)[:1000]}")

    def _as(self, operator, method, path, **options):
        """With the cookies of the login alone, so that unread messages do not pile up."""
        cookie = "; ".join(f"{name}={value}" for name, value in self.cookies[operator].items())
        return self.admin.request(method, path, headers={"cookie": cookie}, **options)


def _view(row, listed):
    value = Question.load(row.question).value if row.kind in ("approval", "tool_batch") else None
    asked = [each["args"] for each in value.get("action_requests", [value])] if value else []
    return SimpleNamespace(**row._asdict(), asked=asked, listed=listed & {*row.actions})


def _goes_on(seed):
    """A seed does not end with a run held, which would keep a place on the worker."""
    return seed.steps_left > 0 or seed.view.status == "busy"
