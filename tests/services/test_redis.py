"""Redis as it is hosted: behind TLS, with the old protocol, as a cluster, or too old."""

import contextlib
import re
import secrets
import socket
import subprocess

import pytest
from channels_redis.pubsub import RedisPubSubChannelLayer
from django.conf import settings as django_settings
from kombu.exceptions import OperationalError
from redis import Redis, RedisError

from consistency.base.connections import redis
from consistency.base.connections.loops import LoopThread
from consistency.base.errors import Invalid, Unavailable
from portal.stack.ports import free_port
from portal.stack.programs import redis_server
from portal.startup.supported import check_redis
from portal.worker.waking import WAKE_TASK, celery_app
from tests.notices.receivers import certified
from tests.support.cluster import GRAPHS, Cluster
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for

PASSWORD = secrets.token_hex(8)
WITHOUT_HELLO = "--rename-command", "HELLO", ""


@contextlib.contextmanager
def redis_with(folder, *options, port=None):
    """Yield its URL."""
    port = port or free_port()

    def listens():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    usual = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--requirepass", PASSWORD]
    command = list(map(str, [redis_server(), *usual, *options]))
    with subprocess.Popen(command, cwd=folder, env={"LC_ALL": "C"}) as server:
        try:
            wait_for(listens)
            yield f"redis://:{PASSWORD}@127.0.0.1:{port}/0"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    """Addresses of a Redis that has a certificate of its own, and knows only the old protocol."""
    folder, port = tmp_path_factory.mktemp("redis"), free_port()
    certified("localhost", folder)
    options = ["--tls-port", port, "--tls-cert-file", "certificate", "--tls-key-file", "key"]
    options += ["--tls-auth-clients", "no", "--unixsocket", "socket", *WITHOUT_HELLO]
    with redis_with(folder, *options) as plain:
        tls = f"rediss://:{PASSWORD}@localhost:{port}/3?protocol=2"
        trusted = f"{tls}&ssl_ca_certs={folder}/certificate"
        yield {
            "new protocol": plain,
            "old protocol": f"{plain}?protocol=2",
            "socket": f"unix://:{PASSWORD}@{folder}/socket?protocol=2",
            "trusted": trusted,
            "unchecked on purpose": f"{tls}&ssl_cert_reqs=none",
            "unknown authority": tls,
            "no options": tls.partition("?")[0],
            "another name": trusted.replace("localhost", "127.0.0.1"),
        }


def publish_with_celery():
    app = celery_app.__wrapped__()
    with app.connection_for_write() as connection:
        connection.ensure_connection(max_retries=0)
        app.send_task(WAKE_TASK, queue="nobody", connection=connection)


def publish_with_channels():
    config = django_settings.CHANNEL_LAYERS["default"]["CONFIG"]
    hosts = [config["hosts"][0] | {"address": django_settings.REDIS_URL}]

    async def publish():
        await RedisPubSubChannelLayer(hosts=hosts).group_send("nobody", {})

    LoopThread("channels").submit(publish()).result()


def publish_with_our_client():
    async def publish():
        await redis.client().publish("nobody", "")

    LoopThread("client").submit(publish()).result()


CLIENTS = [publish_with_celery, publish_with_channels, publish_with_our_client]


@pytest.mark.parametrize("publish", CLIENTS)
@pytest.mark.parametrize("how", ["unknown authority", "no options", "another name"])
def test_no_client_talks_to_a_server_with_a_wrong_certificate(hosted, settings, publish, how):
    settings.REDIS_URL = hosted[how]

    with pytest.raises((RedisError, OperationalError), match="certificate verify failed"):
        publish()


@pytest.mark.parametrize("publish", CLIENTS)
@pytest.mark.parametrize("how", ["old protocol", "socket", "trusted", "unchecked on purpose"])
def test_every_client_follows_the_options_in_the_url(hosted, settings, caplog, publish, how):
    settings.REDIS_URL, server = hosted[how], Redis.from_url(hosted["old protocol"])
    server.config_resetstat()

    check_redis()
    publish()

    assert server.info("commandstats").keys() & {"cmdstat_lpush", "cmdstat_publish"}
    assert "HELLO" not in caplog.text  # A client that tries the new protocol logs its failure.


def test_runs_stream_over_tls_and_a_dropped_event_is_logged(servers, tmp_path, hosted):
    cluster = Cluster(servers, tmp_path, GRAPHS / "streams.json")
    cluster.redis_url = cluster.env["REDIS_URL"] = hosted["trusted"]
    cluster.env["MOCK_MODEL_URL"] = "unused"

    def events():
        parts = cluster.sdk.runs.stream(None, "counter", input={"count": 2}, stream_mode="custom")
        return [part.event for part in parts]

    with cluster, Redis.from_url(hosted["trusted"]) as server:
        server.config_resetstat()
        assert events() == ["metadata", "custom", "custom", "end"]
        wait_for(lambda: "cmdstat_lpush" in server.info("commandstats"), what="a wake-up is sent")
        wait_for(lambda: not server.llen("interlock:celery:default"), what="Celery takes it")
        assert "is failing" not in cluster.log.read_text()

        server.execute_command("ACL", "SETUSER", "default", "-xadd")
        assert "custom" not in events()
        wait_for(lambda: "Publishing live events is failing" in cluster.log.read_text())
        server.execute_command("ACL", "SETUSER", "default", "+xadd")
        assert "custom" in events()
        wait_for(lambda: "Publishing live events works again" in cluster.log.read_text())


@pytest.mark.parametrize("database", ["0", "1"])
@pytest.mark.parametrize("options", [(), ("--rename-command", "INFO", "")])
def test_cluster_is_refused_by_name(tmp_path, settings, options, database):
    with redis_with(
        tmp_path, "--cluster-enabled", "yes", "--cluster-port", free_port(), *options
    ) as url:
        settings.REDIS_URL = url[:-1] + database
        with pytest.raises(Invalid, match="names a Redis Cluster"):
            check_redis()


@pytest.mark.parametrize("version", ["5.0", "6.0"])
def test_old_redis_is_refused_by_name(hosted, settings, version):
    def as_old(data):
        return re.sub(rb"(?<=redis_version:)\d\.\d", version.encode(), data)

    with Proxy(hosted["new protocol"], as_old) as proxy:
        settings.REDIS_URL = proxy.url
        with pytest.raises(Invalid, match=f"names Redis {version}.*needs Redis 6.2 or later"):
            check_redis()


@pytest.mark.parametrize(
    ("options", "named"),
    [("?protocol=3", "HELLO"), ("?protocol=2&colour=red", "colour"), ("?db=x", "'db'")],
)
def test_unusable_url_is_refused_without_its_password(hosted, settings, options, named):
    settings.REDIS_URL = hosted["new protocol"] + options

    with pytest.raises(Invalid, match=re.escape(named)) as refusal:
        check_redis()

    assert PASSWORD not in str(refusal.value)


def test_redis_that_is_down_or_takes_no_writes_is_no_reason_to_refuse(tmp_path, settings):
    with redis_with(tmp_path, "--min-replicas-to-write", 1, "--maxmemory", 1) as url:
        settings.REDIS_URL = url
        check_redis()

    with pytest.raises(Unavailable):
        check_redis()


def test_process_that_started_before_its_redis_stops_once_it_meets_a_cluster(servers, tmp_path):
    cluster, port = Cluster(servers, tmp_path, GRAPHS / "encrypted.json"), free_port()
    try:
        web = cluster.start_web(env={"REDIS_URL": f"redis://:{PASSWORD}@127.0.0.1:{port}"})
        with redis_with(
            tmp_path, "--cluster-enabled", "yes", "--cluster-port", free_port(), port=port
        ):
            assert web.wait(20) == 1
        assert "names a Redis Cluster" in cluster.log.read_text()
    finally:
        cluster.__exit__()
