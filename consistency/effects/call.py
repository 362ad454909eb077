"""One call of an effect: replay it, wait for it, or perform it with its intent stored first."""

import contextlib
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from langgraph.runtime import ExecutionInfo

from consistency.base import payloads
from consistency.base.locks.errors import FencedOut
from consistency.base.values.errors import UnstorableValue
from consistency.effects.declaration import Declaration
from consistency.effects.errors import EffectError, OutcomeUnknown
from consistency.effects.intents import intent_for, likeness_of, take_slot
from consistency.effects.ledger import Ledger, TaskCalls
from consistency.effects.permission import use_approval
from consistency.effects.places import CallingTask
from consistency.effects.records import (
    EffectEventKind,
    EffectKind,
    EffectRecord,
    Intent,
    Slot,
    Status,
    Use,
)
from consistency.effects.replay import Replay
from consistency.effects.same_call import SameCall
from consistency.effects.sync_async import AsyncRunner
from consistency.effects.tools import addressed_to
from consistency.effects.tries import Overtaken, Tries


@dataclass
class RunningEffect:
    """The effect that is being performed."""

    record: EffectRecord
    execution: ExecutionInfo
    position: str
    scope: TaskCalls | None = None


inside: ContextVar[RunningEffect | None] = ContextVar("inside_effect", default=None)


class EffectCall:
    def __init__(
        self,
        declared: Declaration,
        runner: AsyncRunner,
        running: tuple[Ledger, CallingTask, ExecutionInfo],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.declared, self.runner = declared, runner
        self.ledger, self.task, self.execution = running
        self.store = self.ledger.store
        self.args, self.kwargs = args, kwargs
        self.is_in_flight = False
        self._reserved: Slot | None = None

    async def run(self) -> Any:
        try:
            self.ledger.check()
            values = self.declared.values_of(self.args, self.kwargs)
            self.scope = await self.runner.wait(self._open_scope())
            self.intent, shown = self._intent(values)
            self.replay = Replay(
                self.declared, self.runner, self.ledger, self.task, self.scope, self.intent
            )
            if self.declared.kind is EffectKind.MODEL:
                return await self._cached()
            self.tries = Tries(self.declared, self.runner, self.ledger, self.intent, self._invoke)
            inherited, slot = await self.replay.inherited_record(), self.intent.slot
            if inherited or slot in self.scope.earlier:
                # This call was made before and was approved then, perhaps under other names.
                return await self._once(inherited, self.scope.earlier.get(slot))
            is_first_try = slot not in self.scope.filled
            past = await SameCall(self.replay, shown).find() if is_first_try else None
            await self._use_approval(values, is_needed=not (past and past.status == Status.DONE))
            is_new = is_first_try and not past
            if is_new:
                self.ledger.check_new_call()
            erased = await self.replay.erased_record(values) if is_new else None
            if is_new and not erased and self.ledger.places.rewind.is_blind:
                await self.replay.stop_in_doubt("in steps that were copied or imported")
            return await self._once(erased, past)
        except BaseException as error:
            self.release()
            if isinstance(error, FencedOut | OutcomeUnknown):
                self.ledger.fail(error)
            raise

    def abandon(self) -> None:
        self.ledger.fail(self.tries.unknown("it was still under way when its time ran out"))

    def release(self) -> None:
        if self._reserved:
            self.scope.release(self._reserved)
            self._reserved = None

    async def _use_approval(self, values: dict[str, Any], *, is_needed: bool) -> None:
        """A replay needs no approval, but spends one so that no other call can use it."""
        if not (action := self.declared.approval):
            return
        path, earlier_versions, paths = self.task.node_path, self.ledger.earlier_versions, []
        if earlier_versions and self.declared.kind is EffectKind.NODE:
            paths = [path, *await self.runner.wait(earlier_versions.former_paths(path))]
        effect, slot = self.declared.identity(path), self.intent.slot
        with contextlib.nullcontext() if is_needed else contextlib.suppress(EffectError):
            using = use_approval(self.ledger.grants, action, effect, slot, values, paths)
            await self.runner.wait(using)

    async def _open_scope(self) -> TaskCalls:
        outer = inside.get()
        if outer is None or outer.execution is not self.execution:
            return await self.ledger.scope_of(self.task, self.execution)
        # Nested calls get their own scope. A replay of the outer effect skips them, and they must
        # not then count as unreached.
        if outer.scope is None:
            scope = await self.ledger.open_scope(f"{outer.position}/{outer.record.id}")
            outer.scope = outer.scope or scope
        return outer.scope

    def _intent(self, values: dict[str, Any]) -> tuple[Intent, dict[str, Any]]:
        """Return the intent, and the arguments that it records."""
        declared, task = self.declared, self.task
        slot, key = take_slot(declared, self.ledger.thread, task, self.scope, values)
        likeness = likeness_of(declared, task, slot, values)
        if key is None:
            self._reserved = slot
        else:
            # An operator needs all the arguments to look an effect up, not only its key fields.
            values = values | declared.storable_arguments(self.args, self.kwargs)
        # An untracked field may be a secret that its author keeps out of the database.
        hidden = (
            () if declared.kind is EffectKind.CALL else self.ledger.places.unstored_fields(task)
        )
        shown = {name: value for name, value in values.items() if name not in hidden}
        return intent_for(declared, task, slot, key, likeness, shown), shown

    async def _cached(self) -> Any:
        """Repeating a model call only costs money, so it needs no intent."""
        if use := self.scope.earlier.get(self.intent.slot):
            return await self._result_of(await self.runner.wait(self.store.get(use.effect)))
        result = await self.runner.call(self.declared.function, self.args, self.kwargs)
        # If it cannot be stored, saving the node's writes will fail and say why.
        with contextlib.suppress(UnstorableValue):
            await self.runner.wait(self.store.remember(self.intent, payloads.dump(result)))
        return result

    async def _once(self, inherited: EffectRecord | None, earlier: Use | None) -> Any:
        slot, sender = self.intent.slot, uuid.uuid4()
        record = inherited or await self.replay.earlier_record(earlier)
        is_own = bool(inherited) or slot in self.scope.earlier or slot in self.scope.filled
        is_replay = is_own and not inherited and record is not None and record.status == Status.DONE
        pause = 0.01
        while True:
            self.ledger.check()
            with self._mark_in_flight(), contextlib.suppress(Overtaken):
                if record is None:
                    record = await self.runner.wait(self.store.claim(self.intent, sender))
                elif record.status == Status.NOT_PERFORMED:
                    taking = self.store.take(
                        record, self.intent, sender, EffectEventKind.SENT, True
                    )
                    record = await self.runner.wait(taking)
                elif record.is_abandoned:
                    return await self.tries.recover(record, "its worker stopped during the call")
                if record.sender == sender:
                    self.scope.filled[slot] = record.id
                    return await self.tries.perform(record)
            assert record is not None
            if record.status in (Status.DONE, Status.UNKNOWN) and not is_replay:
                record = await self.runner.wait(self.store.link(record, slot))
            if record.status == Status.DONE:
                return await self._result_of(record)
            if record.status == Status.UNKNOWN:
                raise self.tries.unknown("another run made the same call, and got no result")
            if record.status == Status.STARTED:
                await self.runner.sleep(pause := min(pause * 2, 0.25))
                record = await self.runner.wait(self.store.get(record.id))

    async def _invoke(self, record: EffectRecord, function: Any) -> Any:
        token = inside.set(RunningEffect(record, self.execution, self.scope.position))
        try:
            return await self.runner.call(function, self.args, self.kwargs)
        finally:
            inside.reset(token)

    @contextlib.contextmanager
    def _mark_in_flight(self) -> Iterator[None]:
        was_in_flight, self.is_in_flight = self.is_in_flight, True
        try:
            with self.ledger.in_flight():
                yield
        finally:
            self.is_in_flight = was_in_flight

    async def _result_of(self, record: EffectRecord) -> Any:
        result = await self.replay.result_of(record)
        return addressed_to(result, self.declared.tool_call_id(self.args, self.kwargs))
