"""Runs an operation from many clients, and measures what it costs the system."""

import asyncio
import contextlib
import statistics
import time

import psutil

from benchmarks.api import WrongResult


def over_trees(pids, read):
    total = 0
    for root in map(psutil.Process, pids):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += read(process)
    return total


def cpu_seconds(pids):
    return over_trees(pids, lambda process: sum(process.cpu_times()[:4]))  # With reaped children.


def megabytes(pids):
    return over_trees(pids, lambda process: process.memory_info().rss / 2**20)


async def measure(system, operation, count, clients=1):
    """Each client waits for one result before it asks for the next."""
    todo, seconds, wrong, peaks = iter(range(count)), [], [], []

    async def client():
        for number in todo:
            began = time.perf_counter()
            try:
                await operation(system.api, number)
            except WrongResult as error:
                if not system.is_peer:
                    raise
                wrong.append(error)  # It counts as done, which is in the peer's favour.
            seconds.append(time.perf_counter() - began)

    def note_memory():
        peaks.append((megabytes(system.pids), megabytes(system.worker_pids)))

    async def watch_memory():
        while True:
            note_memory()
            await asyncio.sleep(1)

    pids = [*system.pids, *system.server_pids]
    statements, cpu = system.statements(), cpu_seconds(pids)
    watcher, began = asyncio.create_task(watch_memory()), time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    wall = time.perf_counter() - began
    watcher.cancel()
    note_memory()
    return {
        "seconds": wall,
        "per_s": count / wall,
        "p50_ms": 1000 * statistics.median(seconds),
        "last_ms": 1000 * statistics.median(seconds[-5:]),
        "cpu_ms": 1000 * (cpu_seconds(pids) - cpu) / count,
        "statements": (system.statements() - statements) / count,
        "mb": max(total for total, _ in peaks),
        "worker_mb": max(workers for _, workers in peaks),
        "wrong": len(wrong),
    }
