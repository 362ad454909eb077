"""One attempt at a claimed run: lock the thread, run the graph, record how it ended."""

import asyncio
import contextlib
import logging
import uuid
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphDrained
from langgraph.runtime import RunControl
from redis.exceptions import RedisError

from consistency import payloads
from consistency.archive.restoring import restore
from consistency.checkpoints.shapes import Shape
from consistency.connections import postgres, redis
from consistency.graph import Graph
from consistency.locks import incidents
from consistency.locks.errors import FencedOut
from consistency.locks.fence import NO_TRACE
from consistency.locks.models import Incident
from consistency.locks.thread_lock import (
    HeldLock,
    LockLostError,
    LockTimeoutError,
    RedisThreadLock,
    lock_key,
)
from consistency.runs import refusing, status
from consistency.runs.claims import Claim
from consistency.runs.editing import EditExecution
from consistency.runs.events import EventWriter
from consistency.runs.execution import Execution
from consistency.runs.models import Attempt, RunStatus
from consistency.runs.order import Order
from consistency.runs.outcome import Outcome, failure_of, origin_of
from consistency.runs.rows import run_by_key
from consistency.runs.stream_modes import RunStream
from consistency.runs.waiting_inputs import InputExecution, comes_after_inputs, store_waiting_inputs
from consistency.versions.errors import StateMismatch
from consistency.versions.fitting import fit_thread

logger = logging.getLogger(__name__)

# Short, since a holder whose fence is current simply takes an expired lock again.
LOCK_TTL = 5.0
# How long a cancelled graph gets to unwind. After that the fence keeps it harmless.
UNWIND_SECONDS = 2.0
FINISH_STEP_SECONDS = 1.0


class Deployment(Protocol):
    """What an attempt needs to know about its graph."""

    @property
    def assistant_id(self) -> str: ...

    def for_run(
        self, config: RunnableConfig, context: Any, claim: Claim
    ) -> AbstractAsyncContextManager[tuple[Graph, Shape]]: ...

    def retry_delay(self, error: BaseException, failures: int) -> float | None:
        """Seconds until the next try, or None if the run should fail."""


class Handover(NamedTuple):
    """The run goes back in line, for any worker unless this one's code does not fit it."""

    only_for: list[uuid.UUID] | None = None
    outcome: Outcome | None = None


def lock_token(worker: object, fence: int) -> str:
    """Unique, and known to whoever has to free the lock of a dead worker."""
    return f"{worker}:{fence}"


class RunAttempt:
    def __init__(self, claim: Claim, deployment: Deployment) -> None:
        self.claim = claim
        self.hold = claim.hold
        self.deployment = deployment
        self._control = RunControl()
        self._is_halted = asyncio.get_running_loop().create_future()
        self._is_resumable = False
        self._execution: Execution | None = None

    def drain(self) -> None:
        """Hand the run over at its next step boundary."""
        self._control.request_drain()

    def halt(self) -> None:
        """Stop now. The run's row says whether that is a cancel, a timeout or a handover."""
        self._control.request_drain()
        if not self._is_halted.done():
            self._is_halted.set_result(None)

    async def run(self) -> None:
        lock = RedisThreadLock(redis.client(), LOCK_TTL).acquire(
            self.claim.thread,
            timeout=LOCK_TTL + 1,
            token=lock_token(self.claim.worker_id, self.claim.fence),
            is_entitled=self.hold.is_current,
        )
        try:
            async with lock as held:
                await self._run_locked(held)
        except (LockTimeoutError, RedisError) as error:
            logger.warning("Run %s could not lock its thread: %s", self.claim.run_id, error)
            # Its holder has lost the fence. One that is cut off from Postgres never hears of that.
            if isinstance(error, LockTimeoutError) and await self.hold.is_current():
                with contextlib.suppress(RedisError):
                    await redis.client().delete(lock_key(self.claim.thread))
            await self._requeue(Attempt.Cause.HANDOVER)
        except (LockLostError, FencedOut):
            logger.warning("Run %s was taken from this worker.", self.claim.run_id)
        if self.claim.receipts.are_lost:
            incidents.count_soon(Incident.LOST_WRITES)
            message = "Postgres may have lost writes of run %s. It goes on from what is stored."
            logger.warning(message, self.claim.run_id)

    async def give_up(self, error: Exception) -> None:
        """Fail the run because its real outcome could not be recorded."""
        outcome = Outcome(status=RunStatus.ERROR, failure=failure_of(error))
        await status.finish(self.hold, self.claim.id, outcome)

    async def _run_locked(self, lock: HeldLock) -> None:
        claim = self.claim
        stream = RunStream(EventWriter(claim.run_id, claim.thread, claim.fence, lock))
        await stream.writer.emit("metadata", {"run_id": claim.run_id, "attempt": claim.attempt})
        if claim.attempt > 1:
            # The attempt before may have stored steps whose events it never published.
            await stream.writer.emit("gap", {"reason": "restarted"})

        work = asyncio.create_task(self._execute(stream))
        try:
            await asyncio.wait([work, self._is_halted], return_when=asyncio.FIRST_COMPLETED)
            if self._execution and await self._execution.saver.ledger.wind_down():
                # Let the node put the effect's result into the state, where the next turn sees it.
                await asyncio.wait([work], timeout=FINISH_STEP_SECONDS)
        finally:
            if not work.done():
                work.cancel()
                await asyncio.wait([work], timeout=UNWIND_SECONDS)
        # Recorded here, outside the task that a halt cancels.
        match work.result() if work.done() and not work.cancelled() else Handover():
            case Outcome() as outcome:
                await self._finish(stream, outcome)
            case Handover() as handover:
                await self._hand_over(stream, handover)
            case error:
                await self._fail(stream, error)

    async def _execute(self, stream: RunStream) -> Outcome | Handover | BaseException:
        claim = self.claim
        try:
            order = Order.load(claim.work_order)
            stream.modes, self._is_resumable = order.stream_modes, order.is_resumable
            if claim.is_archived:
                await restore(claim.thread)
                claim.receipts.add(NO_TRACE)
            config = self._config(claim, order)
            async with self.deployment.for_run(config, order.context, claim) as (graph, shape):
                try:
                    if claim.shape_id != shape.id or claim.is_quarantined:
                        await fit_thread(self.hold, graph, shape, order)
                        claim.receipts.add(NO_TRACE)
                        order = Order.load((await run_by_key(claim.id)).work_order)
                    if claim.has_inputs_waiting and await comes_after_inputs(claim, order):
                        await self._store_waiting_inputs(graph, shape, stream)
                        claim = self.claim = replace(claim, is_at_rest=False)
                    kind = EditExecution if order.edit else Execution
                    self._execution = kind(
                        claim, order, graph, shape, config, stream, self._control
                    )
                    return await self._execution.run()
                except StateMismatch as error:
                    if others := await refusing.better_workers(claim, order, shape):
                        why = Outcome(status=RunStatus.ERROR, failure=failure_of(error))
                        return Handover(others, why)
                    return await refusing.refusal(claim, shape, error)
        except (GraphDrained, postgres.DatabaseDown, FencedOut):
            return Handover()
        except BaseException as error:
            is_halted = cast(asyncio.Task[Any], asyncio.current_task()).cancelling()
            return Handover() if is_halted else error

    async def _store_waiting_inputs(self, graph: Graph, shape: Shape, stream: RunStream) -> None:
        def execution_of(claim: Claim, order: Order) -> InputExecution:
            config, silent = self._config(claim, order), RunStream(stream.writer)
            return InputExecution(claim, order, graph, shape, config, silent, self._control)

        await store_waiting_inputs(self.claim, execution_of)

    async def _fail(self, stream: RunStream, error: BaseException) -> None:
        outcome = Outcome(status=RunStatus.ERROR, failure=failure_of(error))
        # Not its message, which may hold a secret. That is stored with the run.
        logger.warning(
            "Run %s of %s raised %s.", self.claim.run_id, self.claim.graph_id, origin_of(error)
        )
        if execution := self._execution:
            is_at_fault = partial(execution.is_order_at_fault, error)
            outcome.is_discarded = await postgres.until_it_answers(is_at_fault)
            outcome.is_aside = outcome.is_discarded and execution.order.steers
        outcome.is_at_rest = outcome.is_discarded and self.claim.is_at_rest
        delay = self.deployment.retry_delay(error, self.claim.failures + 1)
        if delay is None or outcome.is_discarded:
            await self._finish(stream, outcome)
        else:
            await stream.writer.flush()
            await self._requeue(Attempt.Cause.ERROR, outcome=outcome, delay=delay)

    async def _hand_over(self, stream: RunStream, handover: Handover) -> None:
        await stream.writer.flush()
        if ended := await self._requeue(Attempt.Cause.HANDOVER, **handover._asdict()):
            await self._publish_end(stream, ended)

    async def _requeue(self, cause: Attempt.Cause, **details: Any) -> Outcome | None:
        requeue = partial(status.requeue, self.hold, self.claim.id, cause, **details)
        return await postgres.until_it_answers(requeue)

    async def _finish(self, stream: RunStream, outcome: Outcome) -> None:
        finish = partial(status.finish, self.hold, self.claim.id, outcome)
        if recorded := await postgres.until_it_answers(finish):
            await self._publish_end(stream, recorded)

    async def _publish_end(self, stream: RunStream, outcome: Outcome) -> None:
        if outcome.questions:
            await stream.release_pause()
        failure = outcome.failure
        error = failure and {"error": failure["error"], "message": failure["message"]}
        await stream.end_subgraphs(error)
        if error:
            await stream.writer.emit("error", error)
        is_rollback = outcome.is_rolled_back and not outcome.failure
        ending = "rollback" if is_rollback else outcome.status.value
        await stream.writer.emit("end", {"run_id": self.claim.run_id, "status": ending})
        await stream.writer.end(self._is_resumable)

    def _config(self, claim: Claim, order: Order) -> RunnableConfig:
        ids = {
            "run_id": str(claim.run_id),
            "thread_id": claim.thread_id,
            "graph_id": claim.graph_id,
            "assistant_id": order.assistant_id or self.deployment.assistant_id,
        }
        config = order.config | {
            "configurable": order.config.get("configurable", {}) | ids,
            "metadata": order.config.get("metadata", {}) | payloads.load(claim.metadata) | ids,
        }
        return cast(RunnableConfig, config)
