"""Runs graphs under random faults, and checks that nothing was lost or done twice."""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.chaos import checker, experiment
from tests.chaos.evidence import Evidence
from tests.chaos.plan import EVERY, GUARDS


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main():
    parser = argparse.ArgumentParser(
        "make chaos", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--seed", type=int, default=1, help="decides the faults and what the clients ask")
    add("--runs", type=positive, default=2000, help="how many must complete")
    add("--seconds", type=positive, default=900, help="time limit for the runs and faults")
    add("--workers", type=positive, default=3, help="worker processes, at least 2")
    add("--threads", type=positive, default=24, help="threads in use at once")
    add("--folder", help="keep logs and evidence here, even if the run passes")
    add(
        "--faults", nargs="+", choices=[*EVERY], default=[*EVERY], metavar="KIND", help="only these"
    )
    add("--without", choices=GUARDS, default="", help="remove a guard: the check must then fail")
    options = parser.parse_args()
    if options.workers < 2:
        parser.error("--workers: a frozen worker needs another to take its runs.")

    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    folder = Path(tempfile.mkdtemp(prefix="interlock-chaos-", dir=options.folder))
    print(f"Logs and evidence: {folder}", flush=True)
    experiment.run(options, folder).save(folder / "evidence.json")
    status = checker.report(Evidence.load(folder / "evidence.json"))
    if status == 0 and not options.folder:
        shutil.rmtree(folder)
    return status


if __name__ == "__main__":
    sys.exit(main())
