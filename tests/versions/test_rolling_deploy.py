"""Real old and new processes on one database. The tests are the steps of one deploy, in order."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import Operator, admin_page, chromium, text_of
from tests.support.waiting import wait_for
from tests.versions.rollout import NEW, Rollout

PAY = {"resume": True}
BAD = 13


@pytest.fixture(scope="module")
def cluster(servers, tmp_path_factory):
    with Rollout(servers, tmp_path_factory.mktemp("rollout")) as cluster:
        cluster.threads = {amount: cluster.paused(amount) for amount in range(1, 17)}
        (cluster.traps / f"{BAD}.bad").touch()
        cluster.add_new_processes()
        yield cluster


def test_old_worker_leaves_newer_runs_to_a_new_one_which_is_killed_mid_migration(cluster):
    sdk, old_worker = cluster.new_sdk, cluster.workers[0]
    (cluster.traps / "1").touch()
    cluster.start_worker(env=NEW)
    # Frozen, the new workers still count as alive, and the old one is sure to take the runs first.
    with cluster.frozen(cluster.workers[1:]):
        runs = {
            amount: sdk.runs.create(cluster.threads[amount], "payments", command=PAY)["run_id"]
            for amount in (1, 2)
        }
        left = "SELECT id FROM consistency_run WHERE only_for IS NOT NULL"
        wait_for(lambda: len(cluster.sql(left)) == 2, what="the old worker hands both over")
    cluster.kill_in_trap(1)

    for amount, run in runs.items():
        values = sdk.runs.join(cluster.threads[amount], run)
        assert sorted(values["paid"], key=str) == [[3, amount * 100], "priced"]
        assert values["currency"] == "EUR"
    assert len(cluster.sql("SELECT id FROM consistency_statemigration")) == 2
    assert old_worker.poll() is None


def test_operator_backfills_watches_pauses_and_retries(cluster):
    with chromium() as browser, admin_page(browser, cluster, Operator(cluster)) as page:
        page.goto("/admin/migrations/")
        chart = page.get_by_label("Threads by version")
        expect(chart).to_have_text("Version 3 2 Version 1 14")
        page.get_by_text("Changes for 14 threads of version 1").click()
        expect(page.get_by_text("Field 'amount' is renamed to 'cents'")).to_be_visible()
        page.get_by_label("threads a second").fill("1")
        page.get_by_role("button", name="Start backfill").click()
        expect(page.get_by_label("Backfill progress")).to_contain_text(
            re.compile("Migrated\\s+[1-9]")
        )
        page.get_by_role("button", name="Pause").click()
        page.get_by_label("threads a second").fill("1,000")
        assert cluster.backfill().status == "paused"
        page.get_by_role("button", name="Resume").click()
        expect(page.get_by_label("Past backfills")).to_contain_text("13 migrated")
        expect(chart).to_have_text("Version 3 15 Version 1 1")

        page.get_by_role("link", name="1 thread of payments").click()
        check_what_a_viewer_gets(cluster, page.url)
        page.get_by_role("button", name="Retry").click()
        expect(page.get_by_text("The thread still does not fit.")).to_be_visible()
        (cluster.traps / f"{BAD}.bad").unlink()
        page.get_by_role("button", name="Retry").click()
        expect(chart).to_have_text("Version 3 16")
        page.get_by_role("link", name="All migrated threads").click()
        expect(page.get_by_text("version 1 to 3")).to_have_count(16)


def check_what_a_viewer_gets(cluster, url):
    viewer = Operator.with_permissions(cluster, "viewer", "view_statemigration")
    text = viewer.read(url)
    assert "it raised ValueError" in text
    assert "Cannot convert" not in text and "Stored state" not in text
    assert cluster.threads[BAD] in viewer.read("/admin/migrations/quarantine/")
    assert viewer.post(url).status_code == 403
    assert viewer.post("/admin/migrations/", graph="payments").status_code == 403
    refusal = Operator(cluster).post("/admin/migrations/", graph="payments", rate="fast")
    assert "The rate is a whole number" in text_of(refusal)


def test_after_a_rollback_runs_say_why_they_fail_until_the_migration_is_undone(cluster):
    for worker in cluster.workers[1:]:
        cluster.kill(worker)
    thread = cluster.threads[5]
    with pytest.raises(Exception, match=r"StateTooNew.*state undo"):
        cluster.sdk.runs.wait(thread, "payments", command=PAY)

    code, undone = cluster.state("undo", env={})
    assert (code, undone["restored"], undone["moved"]) == (1, 14, 2)
    assert [1, 5] in cluster.sdk.runs.wait(thread, "payments", command=PAY)["paid"]
