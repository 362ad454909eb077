"""Makes and restores database dumps. `python -m tests.stored.dumps NAME` stores a new fixture."""

import gzip
import re
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from consistency.base.encryption_keys import SETTING
from tests.support.cluster import GRAPHS, Cluster
from tests.support.servers import Servers

FOLDER = Path(__file__).parent
KEY = "the-key-of-the-stored-fixtures-which-protects-nothing"
QUESTION = [{"role": "user", "content": "Où est ma commande ? 📦"}]


def thread_id(name):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def cluster_at(servers, folder, version, keys, **counts):
    env = {"STORED_VERSION": str(version), "STORED_CHARGES": str(folder / "charges"), SETTING: keys}
    return Cluster(servers, folder, GRAPHS / "stored.json", env=env, **counts)


def dump(cluster):
    options = ["--no-owner", "--no-privileges", "--exclude-table-data=consistency_worker"]
    script = subprocess.check_output(["pg_dump", *options, cluster.database_url], text=True)
    # Older versions of psql do not know these.
    return re.sub(r"(?m)^\\(un)?restrict .*\n", "", script)


def tables_in(script, text):
    """Postgres writes each value out whole, however it has compressed it."""
    blocks = (block.partition("\n\\.\n")[0] for block in script.split("\nCOPY public.")[1:])
    return {each.split()[0] for each in blocks if text in each or text.encode().hex() in each}


def restore(cluster, script):
    """Into a cluster that has not started, and that empties its Redis when it does."""
    cluster.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    command = ["psql", "-Xq", "-1", "-v", "ON_ERROR_STOP=1", cluster.database_url]
    subprocess.run(command, input=script.encode(), stdout=subprocess.DEVNULL, check=True)


def restart(cluster, **env):
    for process in cluster.processes:
        cluster.kill(process)
    cluster.env |= env
    web = cluster.start_web(port=cluster.webs[0].port, wait=False)
    cluster.start_worker()
    cluster.wait_for_web(web)


def add_threads(cluster, form):
    for place, graph in {"asking": "orders", "approving": "orders", "gated": "gated"}.items():
        name = f"{form} {place}"
        cluster.sdk.threads.create(thread_id=thread_id(name), ttl=1)
        cluster.sdk.runs.wait(thread_id(name), graph, input={"card": name, "messages": QUESTION})
    cluster.sdk.runs.wait(thread_id(f"{form} approving"), "orders", command={"resume": "first"})
    cluster.sdk.threads.create(thread_id=thread_id(f"{form} expired"), ttl=1)
    cluster.sdk.store.put_item(["orders"], form, {"card": form})


def make_fixture(path):
    """Plain threads that were migrated from version 1, and encrypted ones made at version 2."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Servers(folder) as servers, cluster_at(servers, folder, 1, "") as cluster:
            add_threads(cluster, "plain")
            restart(cluster, STORED_VERSION="2")
            cluster.command("state", "migrate")
            restart(cluster, **{SETTING: KEY})
            add_threads(cluster, "encrypted")
            cluster.sql("UPDATE auth_user SET password = '!'")
            path.write_bytes(gzip.compress(dump(cluster).encode(), mtime=0))


if __name__ == "__main__":
    make_fixture(FOLDER / f"{sys.argv[1]}.sql.gz")
