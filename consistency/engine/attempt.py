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

from consistency.base import payloads
from consistency.base.connections import postgres, redis
from consistency.base.graph import Graph
from consistency.base.locks.errors import FencedOut
from consistency.base.locks.fence import NO_TRACE
from consistency.base.locks.thread_lock import (
    HeldLock,
    LockLostError,
    LockTimeoutError,
    RedisThreadLock,
    lock_key,
    lock_token,
)
from consistency.engine import refusing
from consistency.engine.editing import EditExecution
from consistency.engine.execution import Execution
from consistency.engine.stream_modes import RunStream
from consistency.engine.waiting_inputs import (
    InputExecution,
    comes_after_inputs,
    store_waiting_inputs,
)
from consistency.queue import status
from consistency.queue.claims import Claim
from consistency.queue.events import EventWriter
from consistency.records.graph_schemas import GraphSchema
from consistency.records.incidents import counting
from consistency.records.incidents.models import Incident
from consistency.records.runs.models import Attempt, RunStatus
from consistency.records.runs.outcome import Outcome, failure_of, origin_of
from consistency.records.runs.rows import run_by_key
from consistency.records.runs.spec import RunSpec
from consistency.schemas.errors import StateMismatch
from consistency.storage.archives.restoring import restore
from consistency.versions.migrate_thread import migrate_thread

logger = logging.getLogger(__name__)

# Short, since a worker whose fence is current can take an expired lock again.
LOCK_TTL = 5.0
# How long a cancelled graph gets to stop. After that, the fence refuses its writes.
UNWIND_SECONDS = 2.0
FINISH_STEP_SECONDS = 1.0


class Deployment(Protocol):
    """What an attempt needs to know about its graph."""

    @property
    def assistant_id(self) -> str: ...

    def for_run(
        self, config: RunnableConfig, context: Any, claim: Claim
    ) -> AbstractAsyncContextManager[tuple[Graph, GraphSchema]]: ...

    def retry_delay(self, error: BaseException, failures: int) -> float | None:
        """Seconds until the next try, or None if the run should fail."""


class Handover(NamedTuple):
    """The run is requeued. If this worker's code does not fit it, `only_for` lists who may try."""

    only_for: list[uuid.UUID] | None = None
    outcome: Outcome | None = None


class RunAttempt:
    def __init__(self, claim: Claim, deployment: Deployment) -> None:
        self.claim = claim
        self.fence = claim.fence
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
            token=lock_token(self.claim.worker_id, self.claim.fence_number),
            is_entitled=self.fence.is_current,
        )
        try:
            async with lock as held:
                await self._run_locked(held)
        except (LockTimeoutError, RedisError) as error:
            logger.warning("Run %s could not lock its thread: %s", self.claim.run_id, error)
            # Our fence is current, so the lock's holder is stale. If that worker cannot reach
            # Postgres, it will never notice and release the lock.
            if isinstance(error, LockTimeoutError) and await self.fence.is_current():
                with contextlib.suppress(RedisError):
                    await redis.client().delete(lock_key(self.claim.thread))
            await self._requeue(Attempt.Cause.HANDOVER)
        except (LockLostError, FencedOut):
            logger.warning("Run %s was taken from this worker.", self.claim.run_id)
        if self.claim.fence.receipts.are_lost:
            counting.count_soon(Incident.LOST_WRITES)
            message = "Postgres may have lost writes of run %s. It goes on from what is stored."
            logger.warning(message, self.claim.run_id)

    async def give_up(self, error: Exception) -> None:
        """Fail the run because its real outcome could not be recorded."""
        outcome = Outcome(status=RunStatus.ERROR, failure=failure_of(error))
        await status.finish(self.fence, self.claim.id, outcome)

    async def _run_locked(self, lock: HeldLock) -> None:
        claim = self.claim
        stream = RunStream(EventWriter(claim.run_id, claim.thread, claim.fence_number, lock))
        await stream.writer.emit("metadata", {"run_id": claim.run_id, "attempt": claim.attempt})
        if claim.attempt > 1:
            # The previous attempt may have stored steps whose events it never published.
            await stream.writer.emit("gap", {"reason": "restarted"})

        work = asyncio.create_task(self._execute(stream))
        try:
            await asyncio.wait([work, self._is_halted], return_when=asyncio.FIRST_COMPLETED)
            if self._execution and await self._execution.effects.ledger.wind_down():
                # Let the node put the effect's result into the state, where the next turn sees it.
                await asyncio.wait([work], timeout=FINISH_STEP_SECONDS)
        finally:
            if not work.done():
                work.cancel()
                await asyncio.wait([work], timeout=UNWIND_SECONDS)
        # Record the outcome here, outside the task that `halt` cancels.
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
            spec = RunSpec.load(claim.work_order)
            stream.modes, self._is_resumable = spec.stream_modes, spec.is_resumable
            if claim.is_archived:
                await restore(claim.thread)
                claim.fence.receipts.add(NO_TRACE)
            config = self._config(claim, spec)
            async with self.deployment.for_run(config, spec.context, claim) as (graph, schema):
                try:
                    if claim.shape_id != schema.id or claim.is_quarantined:
                        await migrate_thread(self.fence, graph, schema, spec)
                        claim.fence.receipts.add(NO_TRACE)
                        spec = RunSpec.load((await run_by_key(claim.id)).work_order)
                    if claim.has_inputs_waiting and await comes_after_inputs(claim, spec):
                        await self._store_waiting_inputs(graph, schema, stream)
                        claim = self.claim = replace(claim, is_at_rest=False)
                    kind = EditExecution if spec.edit else Execution
                    self._execution = kind(
                        claim, spec, graph, schema, config, stream, self._control
                    )
                    return await self._execution.run()
                except StateMismatch as error:
                    if others := await refusing.better_workers(claim, spec, schema):
                        why = Outcome(status=RunStatus.ERROR, failure=failure_of(error))
                        return Handover(others, why)
                    return await refusing.refusal(claim, schema, error)
        except (GraphDrained, postgres.DatabaseDown, FencedOut):
            return Handover()
        except BaseException as error:
            is_halted = cast(asyncio.Task[Any], asyncio.current_task()).cancelling()
            return Handover() if is_halted else error

    async def _store_waiting_inputs(
        self, graph: Graph, schema: GraphSchema, stream: RunStream
    ) -> None:
        def execution_of(claim: Claim, spec: RunSpec) -> InputExecution:
            config, silent = self._config(claim, spec), RunStream(stream.writer)
            return InputExecution(claim, spec, graph, schema, config, silent, self._control)

        await store_waiting_inputs(self.claim, execution_of)

    async def _fail(self, stream: RunStream, error: BaseException) -> None:
        outcome = Outcome(status=RunStatus.ERROR, failure=failure_of(error))
        # Do not log the error's message, which may hold a secret. It is stored with the run.
        logger.warning(
            "Run %s of %s raised %s.", self.claim.run_id, self.claim.graph_id, origin_of(error)
        )
        if execution := self._execution:
            is_at_fault = partial(execution.is_request_at_fault, error)
            outcome.is_discarded = await postgres.until_it_answers(is_at_fault)
            outcome.is_aside = outcome.is_discarded and execution.spec.steers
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
        requeue = partial(status.requeue, self.fence, self.claim.id, cause, **details)
        return await postgres.until_it_answers(requeue)

    async def _finish(self, stream: RunStream, outcome: Outcome) -> None:
        finish = partial(status.finish, self.fence, self.claim.id, outcome)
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

    def _config(self, claim: Claim, spec: RunSpec) -> RunnableConfig:
        ids = {
            "run_id": str(claim.run_id),
            "thread_id": claim.thread_id,
            "graph_id": claim.graph_id,
            "assistant_id": spec.assistant_id or self.deployment.assistant_id,
        }
        config = spec.config | {
            "configurable": spec.config.get("configurable", {}) | ids,
            "metadata": spec.config.get("metadata", {}) | payloads.load(claim.metadata) | ids,
        }
        return cast(RunnableConfig, config)
