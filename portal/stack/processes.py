"""Finding and ending processes.

The stack keeps no pid files, since an unrelated process may have the pid by the time it is read.
Instead, each process carries a mark of the folder that it serves, and is found by that mark.
"""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

POLL_SECONDS = 0.05


def mark_of(folder: Path) -> str:
    """Identifies a folder by inode. A copy gets another mark. A link or a rename keeps the mark."""
    status = folder.stat()
    return f"interlock-{status.st_dev:x}-{status.st_ino:x}"


def find(is_ours: Callable[[psutil.Process], bool]) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        # A process that has gone, or that we may not inspect, is not provably ours.
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if is_ours(process):
                found.append(process)
    return found


def is_alive(process: psutil.Process) -> bool:
    """False for zombies, which stay for ever in a container that has no init to reap them."""
    try:
        # A process shows as a zombie once its first thread ends, while others still hold its ports.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False


def send(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # Also raised if the pid has been reused.
            process.send_signal(number)


def end(processes: list[psutil.Process], number: signal.Signals, grace: float) -> None:
    """Asks with signal `number`, and kills whatever is left after `grace` seconds."""
    send(processes, number)
    send(processes, signal.SIGCONT)  # A frozen process cannot act on the request.
    wait_until(lambda: not any(map(is_alive, processes)), grace)
    kill(processes)


def kill(processes: list[psutil.Process]) -> None:
    send(processes, signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, processes)), 10)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True
