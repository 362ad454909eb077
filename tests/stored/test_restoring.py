"""Dumps, restored beside an empty Redis. Every release must open the committed ones as they are."""

import gzip
import secrets

import pytest
from langgraph_sdk.errors import UnprocessableEntityError

from consistency.base.encryption_keys import SETTING
from tests.stored.dumps import (
    FOLDER,
    KEY,
    QUESTION,
    cluster_at,
    dump,
    restore,
    tables_in,
    thread_id,
)
from tests.support.waiting import wait_for

APPROVE = {"resume": {"approved": True}}
# Each was stored with a ttl of one minute.
AGE = "UPDATE consistency_thread SET updated_at = updated_at - interval '1 minute'"
ARCHIVE_OUT_OF_REACH = """
INSERT INTO consistency_archive (id, thread, sealed_with) VALUES (gen_random_uuid(), 0, '01')
"""


@pytest.mark.parametrize("name", ["first"])
def test_stored_dump_is_upgraded_and_its_paused_threads_finish(servers, tmp_path, name):
    cluster = cluster_at(servers, tmp_path, 3, KEY)
    restore(cluster, gzip.decompress((FOLDER / f"{name}.sql.gz").read_bytes()).decode())
    cluster.command("migrate")
    cluster.sql(AGE)
    with cluster:
        # The worker's first sweep takes the two that are not paused.
        wait_for(lambda: cluster.sdk.threads.count() == 6, 60, "idle threads expire")
        for form, versions in {"plain": [2, 3], "encrypted": [3]}.items():
            cluster.sdk.runs.wait(
                thread_id(f"{form} asking"), "orders", command={"resume": "first"}
            )
            for card in (f"{form} asking", f"{form} approving"):
                values = cluster.sdk.runs.wait(thread_id(card), "orders", command=APPROVE)
                texts = [message["content"] for message in values.pop("messages")]
                assert texts == [QUESTION[0]["content"], f"Charging {card}. " * 20]
                assert values == {
                    "card": card,
                    "amount": "19.90",
                    "log": ["priced", "paid"],
                    "receipt": f"receipt for {card}",
                    "answers": ["first", True],
                    "versions": versions,
                }
                history = cluster.sdk.threads.get_history(thread_id(card))
                assert [each["metadata"]["step"] for each in history] == [2, 1, 0, -1]
            assert cluster.sdk.runs.wait(thread_id(f"{form} gated"), "gated")["log"] == ["priced"]
            assert cluster.sdk.store.get_item(["orders"], form)["value"] == {"card": form}

        assert not (tmp_path / "charges").exists()
        cluster.command("auditlog", "verify")


def use_every_feature(cluster, secret, label):
    """Return a paused thread."""
    sdk, given = cluster.sdk, {"card": secret, "messages": [secret]}
    settings = {"config": {"configurable": {"token": secret}}, "context": {"token": secret}}
    metadata = {"metadata": {"label": label}}
    assistant = sdk.assistants.create("orders", description=secret, **settings, **metadata)
    sdk.crons.create("orders", schedule="0 0 1 1 *", input=given, **settings, **metadata)
    sdk.store.put_item(["cards"], "one", {"deep": [{"label": label}]})
    cluster.sql(
        """INSERT INTO portal_destination (name, channel, is_active, secret, events, has_arguments,
        url) VALUES ('hook', 'webhook', true, '', '{action.opened}', true, %s)""",
        f"{cluster.url}/ok",
    )

    long_text = {"note": secret * 20}
    paused, done = (sdk.threads.create(metadata=long_text | {"label": label}) for _ in range(2))
    paused, done = paused["thread_id"], done["thread_id"]
    for thread in (paused, done):
        key = {"Idempotency-Key": thread}
        sdk.runs.wait(thread, assistant["assistant_id"], input=given, headers=key, **metadata)
        sdk.runs.wait(thread, "orders", command={"resume": secret})
    sdk.runs.wait(done, "orders", command={"resume": {"approved": True, "comment": secret}})
    sdk.threads.update_state(done, {"receipt": secret})
    sdk.threads.copy(done)
    earlier = sdk.threads.get_history(done)[-2]["checkpoint"]
    sdk.runs.wait(done, "orders", checkpoint=earlier)
    failed = sdk.runs.wait(
        cluster.new_thread(), "orders", input={"card": f"declined {secret}"}, raise_error=False
    )
    assert secret in failed["__error__"]["message"]
    erased = cluster.new_thread()
    sdk.runs.wait(erased, "orders", input=given)
    sdk.threads.delete(erased)
    return paused


@pytest.mark.soak
def test_live_dump_shows_only_what_the_manual_says_and_resumes(servers, tmp_path):
    secret, label, old, new = (secrets.token_hex(16) for _ in range(4))
    with cluster_at(servers, tmp_path, 1, old) as first:
        paused = use_every_feature(first, secret, label)
        with pytest.raises(UnprocessableEntityError, match="encrypted here"):
            first.sdk.threads.search(values={"messages": [secret]})
        script = dump(first)

    assert tables_in(script, secret) == set()
    assert tables_in(script, label) == set()
    charges = (tmp_path / "charges").read_text()

    second = cluster_at(servers, tmp_path, 3, f"{new},{old}")
    restore(second, script)
    with second:
        values = second.sdk.runs.wait(paused, "orders", command=APPROVE)
        assert (values["receipt"], values["versions"]) == (f"receipt for {secret}", [2, 3])
        assert (tmp_path / "charges").read_text() == charges
        second.command("state", "migrate")
        assert tables_in(dump(second), secret) == set()

    second.sql(ARCHIVE_OUT_OF_REACH)
    assert "keep all the keys" in second.command("reencrypt", check=False).stderr
    assert len(second.sql("DELETE FROM consistency_archive RETURNING id")) == 1
    assert len(second.sql("SELECT id FROM consistency_keyinuse")) == 2

    # The migrations kept copies under the new key, of questions that were still under the old one.
    assert "No other key is needed" in second.command("reencrypt").stdout
    # Without the old key, all of it opens, and shows that the marker was there to be found.
    second.env[SETTING] = f"none,{new}"
    second.command("reencrypt")
    assert {name.partition("_")[2] for name in tables_in(dump(second), secret)} >= {
        *("checkpoint", "pendingwrite", "blob", "thread", "run", "pendingaction", "decision"),
        *("effect", "statemigration", "auditdetail", "notice", "assistantversion", "cron"),
    }
