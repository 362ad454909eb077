import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.checker import violations
from tests.chaos.evidence import FORK, Evidence

# Only a bound: a slow machine takes longer over the same faults.
pytestmark = pytest.mark.timeout(900)


def chaos(folder, *arguments):
    """A short run, with one fault of each kind. Returns its exit status."""
    options = ["--runs=100", "--seconds=300", "--workers=2", "--threads=16", f"--folder={folder}"]
    with subprocess.Popen(
        [sys.executable, "-m", "tests.chaos", *options, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"INTERLOCK_LEASE_SECONDS": "4"},
    ) as process:
        try:
            return process.wait()
        finally:
            process.terminate()


def test_nothing_is_lost_or_doubled_under_every_kind_of_fault(tmp_path):
    assert chaos(tmp_path) == 0


@pytest.mark.soak
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_checker_finds_forks_once_the_fence_is_removed(tmp_path, seed):
    assert chaos(tmp_path, "--without-fence", f"--seed={seed}") == 1
    (saved,) = tmp_path.glob("*/evidence.json")
    forks = [detail for kind, detail in violations(Evidence.load(saved)) if kind == FORK]
    assert forks
