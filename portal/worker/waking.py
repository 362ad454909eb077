"""Sending the Celery message that wakes a worker. Workers also poll for runs, so a lost message
only delays a run by a moment, and after a duplicate the worker finds nothing to claim."""

import asyncio
import functools
import logging
from concurrent.futures import ThreadPoolExecutor

from celery import Celery

from consistency.base.connections.batching import Batcher
from consistency.base.connections.loops import per_loop
from consistency.base.connections.outages import cause_of

logger = logging.getLogger(__name__)

WAKE_TASK = "interlock.wake"
# Runs that arrive within this many seconds of each other share one message.
PAUSE_AFTER_WAKING = 0.01

# Celery publishes synchronously, and must not hold up the event loop when Redis hangs.
_publisher = ThreadPoolExecutor(1, thread_name_prefix="waking")


@functools.cache
def celery_app() -> Celery:
    # If this were Celery's current app, a graph's own Celery tasks would be sent through it.
    app = Celery("interlock", set_as_current=False, fixups=[])
    app.conf.update(
        # A CELERY_BROKER_URL meant for a graph's own tasks would override `broker_url`. The host is
        # a placeholder that avoids a warning from Kombu: the transport reads REDIS_URL itself.
        broker_read_url="redis://localhost",
        broker_write_url="redis://localhost",
        broker_transport="portal.worker.broker:Transport",
        broker_transport_options={
            "global_keyprefix": "interlock:celery:",
            "socket_connect_timeout": 2,
            "socket_timeout": 5,
            # How soon a consumer gives up a connection that has gone silent.
            "health_check_interval": 3,
            "ack_emulation": False,
            "priority_steps": [0],
            "max_retries": 0,
        },
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        task_ignore_result=True,
        task_publish_retry=False,
        worker_cancel_long_running_tasks_on_connection_loss=True,  # Unset, it logs a warning.
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
    )
    return app


def wake_worker(graph_id: str) -> None:
    _batcher().submit(graph_id)


async def _send(graph_ids: list[str]) -> list[None]:
    try:
        await asyncio.get_running_loop().run_in_executor(_publisher, _publish, set(graph_ids))
    except Exception as error:
        logger.info("Could not wake a worker: %s", cause_of(error))
    await asyncio.sleep(PAUSE_AFTER_WAKING)
    return [None] * len(graph_ids)


def _publish(graph_ids: set[str]) -> None:
    # Imported here, since only a process that serves graphs should have to load them.
    from portal.deployment import deployments

    for queue in {deployments()[graph_id].options.queue for graph_id in graph_ids}:
        celery_app().send_task(WAKE_TASK, queue=queue)


_batcher = per_loop(lambda: Batcher[str, None](_send))
