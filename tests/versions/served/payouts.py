"""Threads of `payout` that wait for approval at version 1, and that version 2 cannot migrate."""

from typing import NamedTuple

from tests.support.waiting import wait_for

CARD, UNKNOWN_CARD = "4111-1111-1111-1111", "4999-0000-1234-5678"


class Payout(NamedTuple):
    thread: str
    key: int

    @property
    def page(self):
        return f"/admin/migrations/quarantine/{self.key}/"


def waiting_payout(cluster, amount, card=CARD):
    thread = cluster.new_thread()
    cluster.sdk.runs.wait(thread, "payout", input={"amount": amount, "card": card})
    (row,) = cluster.sql("SELECT id FROM consistency_thread WHERE thread_id = %s", thread)
    return Payout(thread, row.id)


def deploy_version_2(cluster):
    (cluster.folder / "version 2").touch()


def backfill_to_version_2(cluster, admin):
    deploy_version_2(cluster)
    admin.post("/admin/migrations/", graph="payout")
    wait_for(
        lambda: not cluster.sql("SELECT 1 FROM consistency_backfill WHERE finished_at IS NULL")
    )
