"""Puts a marker wherever a text or JSON column holds a credential or a user's content.

`credentials-0.1.0.sql.gz` is what release 0.1.0 stored of this, with encryption on. To make such a
dump, run this file with that release's tree first on `PYTHONPATH`, and a name for the dump.
"""

import gzip
import sys
import tempfile
from pathlib import Path

from tests.notices.receivers import receiving
from tests.stored.dumps import FOLDER, KEY, cluster_at, dump
from tests.support.browser import Operator
from tests.support.servers import Servers
from tests.support.waiting import wait_for

DESTINATIONS = "/admin/portal/destination/"
OLD_MARKER = "stored-by-the-first-release"
SIGNING = {"INTERLOCK_SECRET_KEY": "signs-the-sessions-of-the-stored-fixtures-and-nothing-else"}


def metadata_of(marker):
    return {"label": marker, "size": 2}


def add_credentials(cluster, receiver, marker):
    """Return the operator, who stays logged in."""
    sdk, operator = cluster.sdk, Operator.in_groups(cluster, f"ann-{marker[:6]}", "Admin")
    for channel in ("slack", "webhook"):
        fields = {
            "name": channel,
            "channel": channel,
            "events": "action.expired",
            "is_active": "on",
        }
        operator.post(f"{DESTINATIONS}add/", new_url=f"{receiver.url}/{marker}", **fields)
    ((webhook,),) = cluster.sql("SELECT max(id) FROM portal_destination")
    operator.post(f"{DESTINATIONS}{webhook}/test/")

    for number in range(3):
        sdk.store.put_item(["cards", marker[:6]], str(number), {"card": marker, "n": number})
    metadata = {"metadata": metadata_of(marker)}
    sdk.assistants.create("orders", **metadata)
    thread = sdk.threads.create(**metadata)["thread_id"]
    sdk.runs.wait(thread, "gated", input={"card": marker}, **metadata)
    # It is refused, as the address is private, but gives the client a signing secret.
    cluster.http.post("/runs", json={"assistant_id": "orders", "webhook": receiver.url})
    cron = sdk.crons.create_for_thread(thread, "gated", schedule="0 0 29 2 *", **metadata)
    cluster.sql(
        "UPDATE portal_cron SET is_paused = true, next_run_date = now() WHERE cron_id = %s",
        cron["cron_id"],
    )
    wait_for(lambda: not cluster.sql("SELECT 1 FROM portal_cron WHERE last_error = ''"))
    wait_for(lambda: not cluster.sql("SELECT 1 FROM portal_notice WHERE status = 'pending'"))
    return operator


def make_fixture(path):
    with tempfile.TemporaryDirectory() as name, Servers(Path(name)) as servers:
        cluster = cluster_at(servers, Path(name), 3, KEY)
        cluster.env |= SIGNING
        with cluster, receiving() as receiver:
            add_credentials(cluster, receiver, OLD_MARKER)
            cluster.sql("UPDATE auth_user SET password = '!' WHERE is_superuser")
            path.write_bytes(gzip.compress(dump(cluster).encode(), mtime=0))


if __name__ == "__main__":
    make_fixture(FOLDER / f"{sys.argv[1]}.sql.gz")
