"""A setting as people type it is understood, or refused by name."""

import os
import runpy
import subprocess
import sys
import tomllib
from importlib.metadata import version

import pytest
from django.core.exceptions import ImproperlyConfigured
from packaging.requirements import Requirement
from packaging.version import Version

from consistency.storage.checkpoints.commit import LARGEST_COMMIT
from portal import settings, time_zones
from tests.support.manual import ROOT
from tests.support.servers import with_path


def interlock(*arguments, **env):
    command = [sys.executable, "-m", "portal", *arguments]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_blanks_and_case_do_not_matter(monkeypatch):
    typed = {"CONCURRENCY": "", "DRAIN_SECONDS": " 2.5 ", "LOG_LEVEL": "Info", "TIME_ZONE": ""}
    for name, value in typed.items():
        monkeypatch.setenv(f"INTERLOCK_{name}", value)

    read = runpy.run_path(settings.__file__)

    assert (read["INTERLOCK_CONCURRENCY"], read["INTERLOCK_DRAIN_SECONDS"]) == (256, 2.5)
    assert (read["LOGGING"]["root"]["level"], read["TIME_ZONE"]) == ("INFO", "UTC")


@pytest.mark.parametrize(
    "setting",
    ["CONCURRENCY=abc", "BODY_MB=1.5", "LEASE_SECONDS=nan", "LOG_LEVEL=loud", "TIME_ZONE=Europe"],
)
def test_bad_value_is_refused_by_name(monkeypatch, setting):
    name, value = f"INTERLOCK_{setting}".split("=")
    monkeypatch.setenv(name, value)

    with pytest.raises(ImproperlyConfigured, match=name):
        runpy.run_path(settings.__file__)


def test_body_limit_goes_up_to_what_a_step_can_store(monkeypatch):
    most = LARGEST_COMMIT >> 20
    monkeypatch.setenv("INTERLOCK_BODY_MB", str(most))
    assert runpy.run_path(settings.__file__)["DATA_UPLOAD_MAX_MEMORY_SIZE"] == LARGEST_COMMIT

    monkeypatch.setenv("INTERLOCK_BODY_MB", str(most + 1))
    with pytest.raises(ImproperlyConfigured, match=f"INTERLOCK_BODY_MB .* to {most}"):
        runpy.run_path(settings.__file__)


def test_command_says_so_in_one_line():
    result = interlock("check", INTERLOCK_CONCURRENCY="0")

    assert result.returncode == 1
    assert result.stderr == "INTERLOCK_CONCURRENCY is a whole number from 1 to 1000000000.\n"


def test_command_before_the_tables_exist_names_the_missing_step(servers):
    empty = with_path(servers.postgres.url, "postgres")
    urls = {"DATABASE_URL": empty, "REDIS_URL": servers.redis.url}

    result = interlock("keys", "create", "shop", **urls)

    assert result.stderr == "CommandError: The database lacks a table. Run `interlock migrate`.\n"


def test_old_name_of_a_zone_works_on_a_system_without_it(monkeypatch, tmp_path):
    monkeypatch.setattr(time_zones, "SYSTEM_ZONES", tmp_path)
    monkeypatch.setenv("INTERLOCK_TIME_ZONE", "Asia/Calcutta")
    assert runpy.run_path(settings.__file__)["TIME_ZONE"] == "Asia/Kolkata"

    # With no path to search, Python has only the tzdata package.
    assert interlock("check", PYTHONTZPATH="").returncode == 0


@pytest.mark.parametrize(
    "name", ["kombu", "langgraph", "langgraph-checkpoint", "psycopg-pool", "uvicorn"]
)
def test_package_whose_insides_we_use_is_capped_at_the_tested_version(name):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (allowed,) = (each.specifier for each in map(Requirement, listed) if each.name == name)
    tested = Version(version(name))

    assert tested in allowed
    assert f"{tested.major}.{tested.minor + 1}" not in allowed
