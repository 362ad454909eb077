import secrets
import subprocess
from pathlib import Path

import pytest

from consistency.base import payloads
from consistency.base.encryption_keys import SETTING, keyring
from consistency.base.values.errors import UnreadableValue
from tests.stored.dumps import restart
from tests.support.cluster import Cluster

CONFIG = Path(__file__).parents[1] / "graphs" / "encrypted.json"
OLD, NEW = secrets.token_hex(32), secrets.token_hex(32)
SECRET = "4111-1111-1111-1111"


@pytest.fixture
def use_keys(monkeypatch):
    def use(setting):
        monkeypatch.setenv(SETTING, setting)
        keyring.cache_clear()

    yield use
    keyring.cache_clear()


def test_payload_opens_only_whole_and_with_its_key(use_keys):
    use_keys(f" {OLD},\r\n")
    payload = payloads.dump(SECRET)
    use_keys(f"{NEW}, {OLD}")
    assert payloads.load(payload) == SECRET
    assert payloads.dump(SECRET) != payload and payloads.are_same(payloads.dump(SECRET), payload)
    with pytest.raises(UnreadableValue, match="damaged"):
        payloads.load(payload[:-1])
    use_keys(NEW)
    with pytest.raises(UnreadableValue, match="needs key"):
        payloads.load(payload)
    use_keys("password")
    with pytest.raises(ValueError, match="shorter than 32"):
        payloads.dump(SECRET)


def is_in_dump(cluster, text=SECRET):
    command = ["pg_dump", cluster.database_url]
    dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return text in dump or text.encode().hex() in dump


def test_data_is_encrypted_later_rotated_and_still_resumes(servers, tmp_path):
    with Cluster(servers, tmp_path, CONFIG) as cluster:

        def start():
            thread = cluster.new_thread()
            cluster.sdk.runs.wait(thread, "card", input={"card": SECRET})
            cluster.sdk.runs.wait(thread, "card", command={"resume": SECRET})
            return thread

        earlier = start()
        assert is_in_dump(cluster)
        restart(cluster, **{SETTING: OLD, "CARD_VERSION": "2"})
        later = start()
        # It is refused, as the address is private, but gives the client a signing secret.
        cluster.http.post("/runs", json={"assistant_id": "card", "webhook": cluster.url})
        assert cluster.sql("SELECT 1 FROM portal_destination") and not is_in_dump(cluster, "whsec_")
        cluster.sdk.runs.wait(earlier, "card", command={"resume": "second"})
        assert cluster.sql("SELECT 1 FROM consistency_statemigration")

        cluster.env[SETTING] = NEW
        assert (
            "which INTERLOCK_ENCRYPTION_KEYS lacks" in cluster.command("worker", check=False).stderr
        )
        restart(cluster, **{SETTING: f"{NEW},{OLD}"})
        assert "No other key is needed" in cluster.command("reencrypt").stdout
        assert not is_in_dump(cluster)

        restart(cluster, **{SETTING: NEW})
        cluster.sdk.runs.wait(later, "card", command={"resume": "second"})
        for thread in (earlier, later):
            values = cluster.sdk.runs.wait(thread, "card", command={"resume": "third"})
            assert (values["receipt"], values["answers"]) == (SECRET, [SECRET, "second", "third"])
        assert not is_in_dump(cluster)
        assert len(cluster.sql("SELECT 1 FROM consistency_effect")) == 2
        cluster.command("auditlog", "verify")
