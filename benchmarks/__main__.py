"""Times Interlock beside Aegra, in alternating rounds, and prints the medians."""

import argparse
import asyncio
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.measuring import measure
from benchmarks.systems import Bench
from benchmarks.workloads import LONG, WORKLOADS, approve, chain5

UNITS = {
    "per_s": "/s",
    "p50_ms": " ms",
    "last_ms": " ms",
    "seconds": " s",
    "stored_mb": " MB",
    "mb": " MB",
}


async def compare(workload, systems, rounds):
    systems = [each for each in systems if not (workload.is_own and each.is_peer)]
    played = {system.name: [] for system in systems}
    for number in range(rounds):
        for system in systems[:: -1 if number % 2 else 1]:
            played[system.name].append(await workload.play(system))
    return {
        name: {key: statistics.median(row[key] for row in rows) for key in rows[0]}
        | {"wrong": sum(row["wrong"] for row in rows)}
        for name, rows in played.items()
    }


def verdict(is_met, target):
    return f" (target {target}{'' if is_met else ', MISSED'})"


def report(workload, results):
    print(workload.title)
    key, peer = workload.figure, results.get("Aegra")
    for name, figures in results.items():
        line = f"  {name:22}{figures[key]:9.1f}{UNITS[key]:4}"
        line += f"{figures['cpu_ms']:8.1f} CPU ms{figures['statements']:7.1f} statements"
        line += f"{figures['mb']:6.0f} MB"
        if peer and figures is not peer:
            gain = figures[key] / peer[key]
            gain = gain if key == "per_s" else 1 / gain
            line += f"  {gain:.2f}x" + (
                verdict(gain >= workload.gain, f"{workload.gain}x") if workload.gain else ""
            )
        for limited, most in workload.limits.items() if figures is not peer else ():
            line += f"  {limited} {figures[limited]:.1f}" + verdict(figures[limited] <= most, most)
        print(line + (f"  {figures['wrong']} wrong" if figures["wrong"] else ""), flush=True)


async def main(options, bench):
    bench.start_servers()
    systems = [bench.interlock(workers) for workers in options.workers]
    systems += [bench.aegra(options.aegra.absolute())] if options.aegra else []
    for system in systems:
        for operation in (chain5, approve):
            await measure(system, operation, 40, 8)
    results = {}
    for name in options.workloads or WORKLOADS:
        workload = (WORKLOADS | LONG)[name]
        results[name] = await compare(workload, systems, 1 if name in LONG else options.rounds)
        report(workload, results[name])
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    for system in systems:
        await system.api.session.close()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workloads", nargs="*", help=f"of: {', '.join(WORKLOADS | LONG)}")
parser.add_argument("--aegra", type=Path, help="a virtual environment that has aegra-api")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--workers", type=int, nargs="+", default=[1])
parser.add_argument("--delay-ms", type=float, default=0, help="added to each trip to Postgres")
parser.add_argument("--json", type=Path, help="a file for all figures")
options = parser.parse_args()
with tempfile.TemporaryDirectory() as folder, Bench(Path(folder), options.delay_ms / 1000) as bench:
    asyncio.run(main(options, bench))
