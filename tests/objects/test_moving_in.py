"""The commands, the chore and the ways in, with real processes."""

import httpx
import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver

from tests.graphs import pauses
from tests.support.cluster import GRAPHS, Cluster
from tests.support.servers import with_path
from tests.support.waiting import wait_for


@pytest.mark.soak
def test_thread_paused_under_plain_langgraph_is_finished_archived_and_exported(
    servers, tmp_path, s3, url
):
    with psycopg.connect(servers.postgres.url, autocommit=True) as admin:
        admin.execute("CREATE DATABASE plain_langgraph TEMPLATE template0 ENCODING 'UTF8'")
    source = with_path(servers.postgres.url, "plain_langgraph")
    with PostgresSaver.from_conn_string(source) as saver:
        saver.setup()
        graph = pauses.nested.copy({"checkpointer": saver})
        for name in ("order-7", "no/slash"):
            graph.invoke({"given": "Ship it?"}, {"configurable": {"thread_id": name}})
    env = {
        "INTERLOCK_ARCHIVE_URL": url,
        "INTERLOCK_ARCHIVE_DAYS": "0.00001",
        "INTERLOCK_ARCHIVE_ENDPOINT": s3.options["endpoint_url"],
        "INTERLOCK_ARCHIVE_REGION": "us-east-1",
        "INTERLOCK_ARCHIVE_ACCESS_KEY": "dummy",
        "INTERLOCK_ARCHIVE_SECRET_KEY": "dummy",
    }
    with Cluster(servers, tmp_path, GRAPHS / "pauses.json", env=env) as cluster:
        (client,) = cluster.sql("SELECT name FROM consistency_client")[0]
        threads = cluster.sdk.threads

        def once_archived():
            wait_for(
                lambda: cluster.sql("SELECT 1 FROM consistency_thread WHERE archive IS NOT NULL")
            )

        done = cluster.command(
            "import", source, "--graph", "nested", "--client", client, check=False
        )
        assert (done.returncode, "no/slash: Invalid" in done.stderr) == (1, True), done.stderr
        assert "1 thread imported and waiting in the inbox." in done.stdout
        with httpx.Client(base_url=cluster.url, follow_redirects=True) as admin:
            token = admin.get("/admin/login/").cookies["csrftoken"]
            admin.post("/admin/login/", data={**cluster.login, "csrfmiddlewaretoken": token})
            (action,) = cluster.sql("SELECT id FROM consistency_pendingaction")[0]
            assert f"/admin/inbox/{action}/" in admin.get("/admin/inbox/").text
            assert "Ship it?" in admin.get(f"/admin/inbox/{action}/").text
            result = cluster.sdk.runs.wait("order-7", "nested", command={"resume": "by sea"})
            assert result["done"] == ["by sea", "after"]

            once_archived()
            (key,) = cluster.sql("SELECT id FROM consistency_thread")[0]
            assert "by sea" in admin.get(f"/admin/consistency/thread/{key}/change/").text
        once_archived()
        assert threads.search(select=["status"]) == [{"status": "idle"}]
        assert threads.search()[0]["values"] == result
        once_archived()
        cluster.command("export", tmp_path / "out", "--client", client)
        threads.delete("order-7")
        wait_for(lambda: not s3.objects(url))

        cluster.command("import", tmp_path / "out", "--client", client)
        assert threads.get_state("order-7")["values"] == result
