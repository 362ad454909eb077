"""A migration's error may quote a secret. Here it is `card_number`, stored under its old name."""

import subprocess

from tests.versions.served.payouts import (
    CARD,
    UNKNOWN_CARD,
    backfill_to_version_2,
    waiting_payout,
)

AS_RELEASE_0_1_0 = """
UPDATE consistency_quarantine SET message = %s, traceback = %s WHERE thread_id = %s
"""


def is_in_dump(cluster, text):
    command = ["pg_dump", cluster.database_url]
    dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return text in dump or text.encode().hex() in dump


def test_error_is_encrypted_also_one_that_the_first_release_stored(cluster, admin):
    payout = waiting_payout(cluster, 5, UNKNOWN_CARD)
    backfill_to_version_2(cluster, admin)
    assert "it raised KeyError" in admin.read(payout.page)
    assert not is_in_dump(cluster, UNKNOWN_CARD)

    cluster.sql(AS_RELEASE_0_1_0, "An earlier message", "An earlier traceback", payout.key)
    cluster.command("reencrypt")

    assert not is_in_dump(cluster, "An earlier")
    page = admin.read(payout.page)
    assert "An earlier message" in page and "An earlier traceback" in page


def test_secret_is_masked_on_every_page_and_in_every_command(cluster, admin):
    payout, _ = (waiting_payout(cluster, 5, UNKNOWN_CARD) for _ in range(2))
    backfill_to_version_2(cluster, admin)
    (cluster.folder / "version 2").unlink()
    waiting_payout(cluster, 7)
    (cluster.folder / "version 2").touch()

    pages = ["/admin/migrations/", f"/admin/migrations/quarantine/?like={payout.key}", payout.page]
    pages.append(f"/admin/consistency/thread/{payout.key}/change/")
    shown = {page: admin.read(page) for page in pages}
    for arguments in (["rehearse"], ["rehearse", "--json", "--samples", "9"]):
        shown[str(arguments)] = cluster.command("state", *arguments, "payout", check=False).stdout

    assert [where for where, text in shown.items() if UNKNOWN_CARD in text or CARD in text] == []
    assert [where for where, text in shown.items() if "KeyError for '*****" not in text] == []
    assert shown[pages[1]].count("KeyError") >= 2
