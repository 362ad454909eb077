import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos import evidence as kinds
from tests.chaos.checker import violations
from tests.chaos.evidence import Evidence
from tests.chaos.plan import EVERY

# Only a bound: a slow machine takes longer over the same faults.
pytestmark = pytest.mark.timeout(900)
SLOW = {"rolling_upgrade", "cut_worker_from_postgres", "cut_worker_from_redis", "restore_dump"}
SLOW |= {"fail_over", "fill_disk"}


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


def test_nothing_is_lost_or_doubled_under_the_quick_faults(tmp_path):
    assert chaos(tmp_path, "--faults", *EVERY.keys() - SLOW) == 0


@pytest.mark.soak
def test_nothing_is_lost_or_doubled_under_every_kind_of_fault(tmp_path):
    assert chaos(tmp_path, "--runs=300", "--seconds=600") == 0


@pytest.mark.soak
@pytest.mark.parametrize(
    ("fault", "guard", "kind"),
    [
        ("freeze_worker_past_lease", "fence", kinds.FORK),
        ("cut_worker_from_postgres", "fence", kinds.FORK),
        ("cut_worker_from_redis", "asking-for-ends", kinds.STUCK_RUN),
        ("fail_over", "eras", kinds.FORK),
        ("fail_over", "derived-keys", kinds.DUPLICATE_EFFECT["deduplicating"]),
        ("restore_dump", "derived-keys", kinds.DUPLICATE_EFFECT["deduplicating"]),
        ("restore_dump", "hold", kinds.SENT_WHILE_HELD),
        ("fill_disk", "waiting-for-disk", kinds.SURPRISE),
        ("rolling_upgrade", "old-orders", kinds.SURPRISE),
    ],
)
def test_the_checker_finds_what_a_fault_does_once_its_guard_is_removed(
    tmp_path, fault, guard, kind
):
    assert chaos(tmp_path, "--runs=40", "--faults", fault, "--without", guard) == 1
    (saved,) = tmp_path.glob("*/evidence.json")
    assert kind in {found for found, _ in violations(Evidence.load(saved))}
