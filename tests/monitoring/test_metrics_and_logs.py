"""What Prometheus, a log collector and the overview are told."""

import re
from pathlib import Path

import httpx
import yaml

from tests.monitoring.watching import log_lines, scrape
from tests.support.browser import Operator, text_of
from tests.support.waiting import wait_for

ALERTS = Path(__file__).parents[2] / "docs" / "alerts.yml"


def new_key(admin, *scopes, **fields):
    (client,) = admin.cluster.sql("SELECT min(id) AS id FROM consistency_client")
    reply = admin.post("/admin/portal/apikey/add/", client=client.id, scopes=scopes, **fields)
    return next(iter(re.findall(r"ilk_[\w-]{43}", reply.text)), None) or text_of(reply)


def run_checked(cluster, fails, **headers):
    thread = cluster.new_thread()
    body = {"assistant_id": "checked", "input": {"fails": fails}}
    reply = cluster.http.post(f"/threads/{thread}/runs/wait", json=body, headers=headers)
    return thread, cluster.sdk.runs.list(thread)[0]["run_id"], reply


def test_log_lines_carry_request_thread_and_run_ids(cluster):
    thread, run, reply = run_checked(cluster, True, **{"x-request-id": "from-proxy.1"})

    ids = {"thread_id": thread, "run_id": run}
    assert reply.headers["x-request-id"] == "from-proxy.1"
    assert log_lines(cluster, request_id="from-proxy.1", status=200, **ids)
    assert log_lines(cluster, message='Checking "stock"\nnow', graph_id="checked", **ids)
    assert log_lines(cluster, logger="consistency.engine.attempt", attempt=1, **ids)
    assert cluster.api_key not in cluster.log.read_text()

    odd = cluster.http.get("/admin/login/", headers={"x-request-id": "not an id"})
    assert re.fullmatch(r"[0-9a-f]{16}", odd.headers["x-request-id"])
    (line,) = log_lines(cluster, request_id=odd.headers["x-request-id"])
    assert "thread_id" not in line


def test_log_says_where_a_run_failed_but_not_its_message(cluster):
    _, run, reply = run_checked(cluster, True)

    (line,) = log_lines(cluster, logger="consistency.engine.attempt", run_id=run)
    assert re.search(r"raised LookupError at \S+/monitoring\.py:\d+ in check\.$", line["message"])
    assert "Out of stock" in reply.text
    assert "Out of stock" not in cluster.log.read_text()


def test_two_workers_count_each_run_once_for_metrics_and_overview(cluster, operator):
    for fails in (False, False, True):
        run_checked(cluster, fails)
    (real,) = cluster.sql(
        """SELECT count(*) AS runs, count(*) FILTER (WHERE status = 'error') AS failed,
            max(finished_at) AS last FROM consistency_run WHERE graph_id = 'checked'"""
    )
    wait_for(lambda: cluster.sql("SELECT 1 FROM portal_tallymark WHERE until > %s", real.last))

    metrics = scrape(cluster)

    assert metrics["runs_total checked"] == metrics["run_seconds_bucket checked 60.0"] == real.runs
    assert metrics["run_failures_total checked"] == real.failed
    assert 0 < metrics["run_seconds_sum checked"] < 60 * real.runs
    for period in ("hour", "day"):
        page = operator.read(f"/admin/?period={period}")
        assert f"checked 0 0 {real.runs} {real.failed} " in page
        assert int(re.search(r"Runs finished (\d+) in all", page)[1]) >= real.runs
        assert f"{metrics['failed_threads']:.0f} Failed threads" in page

    rules = [
        rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]
    ]
    used = {name for rule in rules for name in re.findall(r"interlock_(\w+)", rule["expr"])}
    assert used and used <= {name.split()[0] for name in metrics}


def test_a_paused_graph_shows_a_growing_queue(cluster, admin):
    admin.post("/admin/graphs/", pause="refunds").raise_for_status()
    run = cluster.sdk.runs.create(cluster.new_thread(), "refunds", input={})
    metrics, page = scrape(cluster), admin.read("/admin/")
    cluster.sdk.runs.cancel(run["thread_id"], run["run_id"])
    admin.post("/admin/graphs/", resume="refunds").raise_for_status()

    assert (metrics["queued_runs refunds"], metrics["paused_graphs"]) == (1, 1)
    assert metrics["queue_age_seconds refunds"] > 0 == metrics["queue_age_seconds slow"]
    assert "1 Paused graphs" in page and "0 running , 1 queued , 2 workers" in page


def test_the_overview_shows_only_what_the_user_may_view(cluster):
    page = Operator.with_permissions(cluster, "ina", "view_pendingaction").read("/admin/")
    assert "Waiting for a decision" in page
    assert "Failed threads" not in page and "checked" not in page


def test_metrics_need_their_own_scope(cluster, admin):
    def status(path, **headers):
        return httpx.get(cluster.url + path, headers=headers).status_code

    scraper, app = new_key(admin, "metrics"), new_key(admin, "read", "run", "answer", "steer")
    assert status("/metrics") == status("/metrics", authorization="Bearer wrong") == 401
    assert status("/metrics", authorization=f"Bearer {app}") == 403
    assert status("/metrics", authorization=f"Bearer {scraper}") == 200
    assert status("/assistants/slow", **{"x-api-key": scraper}) == 403


def test_a_key_shows_its_last_use_and_stops_when_it_expires(cluster, admin):
    assert "That time has passed" in new_key(admin, "read", expires_at="2020-01-31")
    key = new_key(admin, "read", name="Short-lived", expires_at=" 2999-01-31 18:00 ")
    listing = f"/admin/portal/apikey/?q={key[:12]}"

    def status():
        return cluster.http.get("/assistants/slow", headers={"x-api-key": key}).status_code

    assert re.search(r"expires in .* never", admin.read(listing))
    assert status() == 200
    wait_for(lambda: "just now" in admin.read(listing))
    cluster.sql("UPDATE portal_apikey SET expires_at = now() WHERE name = 'Short-lived'")
    assert status() == 401
    assert "read expired" in admin.read(listing)
