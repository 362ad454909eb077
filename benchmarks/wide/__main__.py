"""Times every route and command, the admin and the queue, on a small and on a large database."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.wide import admin, api, backlog, commands, examples
from benchmarks.wide.seeding import seed
from benchmarks.wide.stopwatch import CONFIG, Site
from tests.support.cluster import Cluster
from tests.support.sandbox import Sandbox
from tests.support.servers import Servers

SMALL = 1_000
PARTS = {
    "admin": admin.time_actions,
    "api": api.time_routes,
    "examples": examples.time_examples,
    "commands": commands.time_commands,
    "backlog": backlog.time_backlogs,
}


def measure(servers, folder, threads, parts):
    folder.mkdir()
    sandbox = Sandbox(folder / "sandbox.db")
    sandbox.start()
    try:
        with Cluster(servers, folder, CONFIG, env={"SANDBOX_URL": sandbox.url}) as cluster:
            print(f"Seeding {threads:,} threads.", file=sys.stderr)
            site = Site(cluster, sandbox, threads)
            seed(site)
            if "admin" in parts:
                admin.time_pages(site)  # Before a worker empties the queue that they show.
            cluster.start_worker()
            site.wait_until_quiet()
            for part in parts:
                print(f"Timing: {part}.", file=sys.stderr)
                PARTS[part](site)
            return site.timings
    finally:
        sandbox.kill()


def report(small, large, threads):
    """Return whether all were within their limits."""
    print(f"{'Median ms, by threads':84}{SMALL:>9,}{threads:>9,}")
    are_all_fast = True
    for name, timing in large.items():
        is_slow = timing.is_slow or small[name].is_slow or timing.has_outgrown(small[name])
        are_all_fast &= not is_slow
        print(f"{name:84}{small[name].ms:9,.1f}{timing.ms:9,.1f}{'  SLOW' * is_slow}")
    return are_all_fast


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=100_000, help="of the large database")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    if options.threads < SMALL or options.threads % SMALL:
        parser.error(f"--threads must be a multiple of {SMALL}")
    with tempfile.TemporaryDirectory() as name, Servers(Path(name)) as servers:
        small = measure(servers, Path(name, "small"), SMALL, options.only)
        large = measure(servers, Path(name, "large"), options.threads, options.only)
    sys.exit(0 if report(small, large, options.threads) else 1)


if __name__ == "__main__":
    main()
