"""A small disk of a test's own, which it can fill up. It takes root, on Linux."""

import contextlib
import errno
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest

from portal.stack import postgres_account
from tests.support.servers import with_path


class Disk:
    def __init__(self, folder):
        self.folder = folder

    @contextlib.contextmanager
    def full(self):
        """Yield a function that also takes what has come free since."""
        filler = self.folder / "filler"

        def fill():
            try:
                with filler.open("ab", buffering=0) as file:
                    while True:
                        file.write(bytes(2**20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

        try:
            fill()
            yield fill
        finally:
            filler.unlink()

    @contextlib.contextmanager
    def shrunk(self):
        """Full at once, however large it is, and also while its users free what they can."""

        def resize(size):
            command = ["mount", "-o", f"remount,size={size}", self.folder]
            return subprocess.run(command, capture_output=True).returncode == 0

        whole = shutil.disk_usage(self.folder).total
        while not resize(shutil.disk_usage(self.folder).used):
            pass  # It has grown meanwhile.
        try:
            yield
        finally:
            assert resize(whole)

    @contextlib.contextmanager
    def holding(self, database_url):
        """Move a database here before anything connects to it. It is dropped at the end.

        Its write-ahead log stays where it is, so Postgres lives on when this disk is full. To
        fill that too, start `Servers` in `folder` instead.
        """
        name, place = urlsplit(database_url).path[1:], self.folder / "tablespace"
        place.mkdir()
        postgres_account.hand_over(place)

        def execute(*statements):
            with psycopg.connect(with_path(database_url, "postgres"), autocommit=True) as admin:
                for statement in statements:
                    admin.execute(statement)

        execute(
            f"CREATE TABLESPACE {name} LOCATION '{place}'",
            f"ALTER DATABASE {name} SET TABLESPACE {name}",
        )
        try:
            yield
        finally:
            execute(f"DROP DATABASE {name} WITH (FORCE)", f"DROP TABLESPACE {name}")


@contextlib.contextmanager
def small_disk(megabytes=48):
    """It is held in memory. The test is skipped where it cannot be mounted."""
    # Not under pytest's folders, which Postgres's account cannot enter.
    with tempfile.TemporaryDirectory(prefix="interlock-disk-") as folder:
        mount = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m,mode=755", "tmpfs", folder]
        mounted = subprocess.run(mount, capture_output=True, text=True)
        if mounted.returncode:
            pytest.skip(
                f"A full disk needs a tmpfs, which root can mount: {mounted.stderr.strip()}"
            )
        try:
            yield Disk(Path(folder))
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)
