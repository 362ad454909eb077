"""The code of a released version, to run beside this one."""

import io
import subprocess
import tarfile

import pytest

from tests.support.manual import ROOT

FIRST_RELEASE = "7af70c2"


def release_env(folder, commit=FIRST_RELEASE):
    """Unpack it into `folder`, and return what makes a process run that code."""
    if subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT, check=False).returncode:
        pytest.skip(f"This checkout's history does not reach back to {commit}.")
    archive = ["git", "archive", commit, "consistency", "portal", "templates", "agents"]
    packed = subprocess.run(archive, cwd=ROOT, check=True, capture_output=True).stdout
    with tarfile.open(fileobj=io.BytesIO(packed)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": str(folder)}
