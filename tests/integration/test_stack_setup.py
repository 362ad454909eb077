"""The installer, on a PATH that holds only stand-ins, so that nothing is really installed."""

import subprocess
from pathlib import Path

import pytest

INSTALLER = Path(__file__).parents[2] / "scripts" / "install-packages"


def install(folder, programs):
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    command = [INSTALLER, "postgres", "redis"]
    return subprocess.run(command, env={"PATH": str(folder)}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("manager", "line"),
    [
        ("apt-get", "sudo apt-get update && sudo apt-get install -y postgresql redis-server"),
        ("dnf", "sudo dnf install -y postgresql-server /usr/bin/redis-server"),
    ],
)
def test_user_who_may_not_install_is_given_the_line_to_run(tmp_path, manager, line):
    result = install(tmp_path, {"id": "echo 1000", "sudo": "exit 1", manager: "echo called"})
    assert (result.returncode, result.stdout) == (1, "")
    assert f"\n  {line}\n" in result.stderr


def test_homebrew_needs_no_root_and_the_packages_are_named(tmp_path):
    result = install(tmp_path, {"id": "echo 1000", "brew": 'echo brew "$@"'})
    assert result.stdout.splitlines() == [
        "Installing with brew: postgresql@17 redis",
        "brew install postgresql@17 redis",
    ]


def test_unknown_system_is_told_what_is_missing(tmp_path):
    result = install(tmp_path, {})
    assert result.returncode == 1
    assert "postgres redis" in result.stderr
