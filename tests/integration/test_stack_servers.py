import os
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import psycopg
import pytest
import redis

from portal.stack import postgres_account, processes, programs
from portal.stack.errors import StackError
from portal.stack.ports import free_port
from portal.stack.postgres import PrivatePostgres
from portal.stack.redis import PrivateRedis

PASSWORD = 'a "secret" @:/#\\é'


@pytest.fixture(scope="module")
def shared_postgres(tmp_path_factory):
    # As root, this is a folder that the account running Postgres cannot enter.
    closed = tmp_path_factory.mktemp("closed")
    closed.chmod(0o700)
    server = PrivatePostgres(closed / "with space", PASSWORD, free_port())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LC_ALL", "xx_XX.ISO-8859-1")
        server.start()
    sql(server, "CREATE TABLE kept AS SELECT 'café' AS word")
    yield server
    server.stop()


@pytest.fixture
def postgres(shared_postgres):
    if not shared_postgres.running:
        shared_postgres.start()
    return shared_postgres


@pytest.fixture
def cache(tmp_path):
    server = PrivateRedis(tmp_path / "redis", PASSWORD, free_port())
    server.start()
    yield server
    server.stop()


@pytest.fixture(params=["postgres", "cache"])
def server(request):
    return request.getfixturevalue(request.param)


def sql(server, query):
    with psycopg.connect(server.url, autocommit=True) as connection:
        cursor = connection.execute(query)
        return cursor.fetchone()[0] if cursor.description else None


def works(server):
    if isinstance(server, PrivatePostgres):
        return sql(server, "SELECT word FROM kept") == "café"
    with redis.Redis.from_url(server.url) as client:
        return client.ping()


def family(server):
    main = psutil.Process(server.pid)
    return [main, *main.children()]


def test_postgres_is_durable_and_utf8_whatever_the_locale(postgres):
    expected = {
        "server_encoding": "UTF8",
        "fsync": "on",
        "synchronous_commit": "on",
        "max_connections": "200",
        "jit": "off",
        "unix_socket_directories": "",
    }
    assert {name: sql(postgres, f"SHOW {name}") for name in expected} == expected
    assert sql(postgres, "SELECT upper(word) FROM kept") == "CAFÉ"


def test_data_is_inside_a_closed_folder_that_stays_closed(postgres):
    table = sql(postgres, "SELECT pg_relation_filepath('kept')")
    assert (postgres.data / table).resolve().is_relative_to(postgres.folder.resolve())
    assert (postgres.data / table).is_file()
    assert postgres.folder.parent.stat().st_mode & 0o777 == 0o700


def test_servers_need_the_password(postgres, cache):
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(postgres.url, password="wrong")
    client = redis.Redis.from_url(f"redis://127.0.0.1:{cache.port}")
    with pytest.raises(redis.AuthenticationError), client:
        client.ping()


def test_servers_listen_on_loopback_only(postgres, cache):
    assert sql(postgres, "SHOW listen_addresses") == "127.0.0.1"
    with redis.Redis.from_url(cache.url) as client:
        assert client.config_get("bind") == {"bind": "127.0.0.1"}


def test_password_is_not_on_the_command_line(server):
    assert "secret" not in " ".join(psutil.Process(server.pid).cmdline())


def test_killed_server_restarts_on_its_port(server):
    before = family(server)
    os.kill(server.pid, signal.SIGKILL)
    server.start()
    assert works(server)
    assert not any(map(processes.is_alive, before))


def test_frozen_server_stops(server):
    frozen = family(server)
    processes.send(frozen, signal.SIGSTOP)
    server.stop()
    assert not any(map(processes.is_alive, frozen))


def test_backend_that_outlives_a_killed_postgres_is_ended(postgres):
    with psycopg.connect(postgres.url) as connection:
        backend = psutil.Process(connection.info.backend_pid)
        backend.suspend()
        os.kill(postgres.pid, signal.SIGKILL)
        postgres.start()
    assert works(postgres)
    assert not processes.is_alive(backend)


def test_new_owner_replaces_an_orphaned_server(server):
    heir = type(server)(server.folder, PASSWORD, server.port)
    try:
        heir.start()
        assert not server.running
        assert works(heir)
    finally:
        heir.stop()


def test_stranger_with_the_old_pid_is_left_alone(postgres):
    pid_file = postgres.data / "postmaster.pid"
    rest = pid_file.read_text().partition("\n")[2]
    postgres.stop()
    account = postgres_account.account()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=account and account.pw_uid) as other:
        pid_file.write_text(f"{other.pid}\n{rest}")
        postgres.start()
        assert works(postgres)
        assert other.poll() is None


def test_copy_of_the_folder_runs_beside_the_original(postgres, tmp_path):
    postgres.stop()
    shutil.copytree(postgres.folder, tmp_path / "copy")
    postgres.start()
    copy = PrivatePostgres(tmp_path / "copy", PASSWORD, free_port())
    try:
        copy.start()
        assert works(copy)
    finally:
        copy.stop()
    assert works(postgres)


def test_wrong_password_for_existing_data_is_named(postgres):
    with pytest.raises(StackError, match="another password"):
        PrivatePostgres(postgres.folder, "other", postgres.port).start()


def test_taken_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(StackError, match=f"port {port} is in use"):
            PrivateRedis(tmp_path, PASSWORD, port).start()


def test_servers_import_without_django():
    code = "import sys, portal.stack.postgres, portal.stack.redis; print('django' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.fixture
def empty_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "ROOT", tmp_path)
    monkeypatch.setenv("PATH", "")
    return tmp_path


@pytest.mark.parametrize(
    "layout",
    ["usr/lib/postgresql/{}/bin", "usr/pgsql-{}/bin", "opt/homebrew/opt/postgresql@{}/bin"],
)
def test_newest_postgres_is_chosen_unless_the_data_needs_another(empty_machine, layout):
    folders = {major: empty_machine / layout.format(major) for major in (9, 15, 17)}
    for folder in folders.values():
        folder.mkdir(parents=True)
        (folder / "initdb").touch(0o755)
        (folder / "postgres").touch(0o755)
    assert programs.postgres_folder() == folders[17]
    assert programs.postgres_folder("15") == folders[15]


@pytest.mark.parametrize("kind", [PrivatePostgres, PrivateRedis])
def test_missing_program_says_how_to_install_it(empty_machine, kind):
    with pytest.raises(StackError, match=f"{kind.name} is not installed.*apt-get install"):
        kind(empty_machine / "data", PASSWORD, free_port()).start()
