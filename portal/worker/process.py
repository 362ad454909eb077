"""A worker: Celery on the main thread, and a thread each for runs, heartbeat and maintenance."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Mapping
from typing import NoReturn

from celery import signals
from celery.exceptions import SecurityWarning
from django.conf import settings

from consistency.base.connections.loops import LoopThread
from consistency.base.connections.outages import Outage
from portal.deployment import Deployment
from portal.maintenance.jobs import run_maintenance
from portal.worker.crash_isolation import CrashIsolation
from portal.worker.heartbeat import Heartbeat
from portal.worker.launch import Launch
from portal.worker.runner import LONGEST_HALT, Runner
from portal.worker.waking import WAKE_TASK, celery_app

logger = logging.getLogger(__name__)

# A worker restarts if sync nodes outlive their runs by this many seconds. The first limit applies
# when such nodes fill an eighth of the threads. With fewer, the worker also waits until it is idle.
MANY_STUCK_SECONDS, FEW_STUCK_SECONDS = 5, 60


class WorkerProcess:
    def __init__(
        self,
        deployments: Mapping[str, Deployment],
        queues: list[str],
        only: list[int] | None,
        launch: Launch,
    ) -> None:
        self.queues, self.launch = queues, launch
        self.runner = Runner(deployments, settings.INTERLOCK_CONCURRENCY, only)
        self.run_loop, self.heartbeat_loop = LoopThread("runs"), LoopThread("heartbeat")
        self.heartbeat = Heartbeat(self.runner, self.run_loop.loop)
        self.crash_isolation = CrashIsolation(self.runner, queues, launch)
        self.stop_requested = threading.Event()

    def serve(self) -> NoReturn:
        for stop_signal in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop_signal, lambda *_: self.stop_requested.set())
        self.run_loop.submit(self.runner.serve())
        self.heartbeat_loop.submit(self.heartbeat.start())
        if self.runner.only:
            self._supervise()
        self.heartbeat_loop.submit(self.crash_isolation.serve())
        LoopThread("maintenance").submit(run_maintenance())
        threading.Thread(target=self._supervise, name="watch", daemon=True).start()
        try:
            self._consume()
        finally:
            self.stop_requested.set()
            threading.Event().wait()  # `_supervise` ends the process.
        raise AssertionError

    def _consume(self) -> None:
        app = celery_app()

        @app.task(name=WAKE_TASK)
        def wake() -> None:
            self.run_loop.loop.call_soon_threadsafe(self.runner.wake)

        # The warning is about pickled messages, which this worker does not accept.
        warnings.filterwarnings("ignore", category=SecurityWarning)
        signals.setup_logging.connect(lambda **_: None, weak=False)  # Keep Django's logging.
        signals.worker_shutting_down.connect(lambda **_: self.stop_requested.set(), weak=False)
        outage = Outage(logger, "Celery")

        def is_shown(record: logging.LogRecord) -> bool:
            """Celery logs a traceback each time that it gives up. One line a minute is enough."""
            error = record.exc_info[1] if record.exc_info else None
            if error is None or record.levelno < logging.CRITICAL:
                return True
            outage.report(error)
            return False

        logging.getLogger("celery.worker").addFilter(is_shown)
        while not self.stop_requested.is_set():
            # Celery gives up on some replies, such as a read-only Redis's. The runs must go on.
            try:
                app.Worker(
                    hostname=f"{self.runner.id}@interlock",
                    queues=self.queues,
                    pool_cls="solo",
                    quiet=True,
                    without_gossip=True,
                    without_mingle=True,
                    without_heartbeat=True,
                ).start()
            except Exception as error:
                outage.report(error)
            self.stop_requested.wait(2)

    def _supervise(self) -> NoReturn:
        """End the process when it is told to stop or has no work left. Restart it when stuck."""
        runner, reason = self.runner, None
        while not self.stop_requested.wait(0.2):
            if runner.is_done:
                break
            if reason := self._restart_reason():
                logger.error("Restarting this worker: %s", reason)
                break
        self.crash_isolation.terminate()
        seconds = settings.INTERLOCK_DRAIN_SECONDS
        end_by = time.monotonic() + seconds + LONGEST_HALT + 1
        runner.is_draining = True
        drained = self.run_loop.submit(runner.drain(seconds))
        while (
            not drained.done() and not self.heartbeat.is_loop_wedged and time.monotonic() < end_by
        ):
            time.sleep(0.02)
        self.crash_isolation.wait(until=end_by + 1)
        with contextlib.suppress(Exception):  # Other workers recover any run that is left.
            self.heartbeat_loop.submit(self.heartbeat.leave()).result(2)
        logging.shutdown()
        sys.stdout.flush()
        if reason and not runner.only and not self.stop_requested.is_set():
            self.launch.replace_this_process()
        # Python would wait for every thread, and a sync node may never return.
        os._exit(0)

    def _restart_reason(self) -> str | None:
        runner = self.runner
        stuck = runner.threads.stuck_for(runner.in_flight)
        are_many = sum(age > MANY_STUCK_SECONDS for age in stuck) >= runner.threads.size // 8
        if are_many or (max(stuck, default=0) > FEW_STUCK_SECONDS and not runner.in_flight):
            return f"sync nodes are still running although their runs have ended: {len(stuck)}."
        if self.heartbeat.is_loop_wedged:
            return "an async node is blocking the event loop, so an ended run cannot be stopped."
        return None
