"""One call of an effect: replay it, wait for it, or perform it with its intent stored first."""

import contextlib
import hashlib
import time
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from langgraph.runtime import ExecutionInfo
from langgraph.types import Command
from pydantic import ValidationError

from consistency import payloads
from consistency.effects.declaration import Declaration
from consistency.effects.errors import EffectError, OutcomeUnknown
from consistency.effects.keys import digest_of
from consistency.effects.ledger import MODEL_LABEL, NODE_LABEL, Ledger, Scope
from consistency.effects.permission import use_approval
from consistency.effects.places import Task
from consistency.effects.records import ERASED, Happening, Intent, Kind, Record, Slot, Status
from consistency.effects.styles import Style
from consistency.effects.tools import addressed_to
from consistency.effects.tries import Overtaken, Tries, refusal_in
from consistency.locks.errors import FencedOut
from consistency.values.codec import encode
from consistency.values.errors import UnreadableValue, UnstorableValue
from consistency.versions.errors import StateMismatch

# How long a new call waits for calls made in parallel with it to be recognised.
WAIT_FOR_SIBLINGS = 2.0
# The record names a larger argument by its digest.
LARGEST_SHOWN_FIELD = 2048


@dataclass
class Inside:
    """The effect that is being performed."""

    record: Record
    execution: ExecutionInfo
    position: str
    scope: Scope | None = None


inside: ContextVar[Inside | None] = ContextVar("inside_effect", default=None)


class EffectCall:
    def __init__(
        self,
        declared: Declaration,
        style: Style,
        running: tuple[Ledger, Task, ExecutionInfo],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.declared, self.style = declared, style
        self.ledger, self.task, self.execution = running
        self.store = self.ledger.store
        self.args, self.kwargs = args, kwargs
        self.is_in_flight = False
        self._reserved: tuple[Scope, Slot] | None = None

    async def run(self) -> Any:
        try:
            self.ledger.check()
            values = self.declared.values_of(self.args, self.kwargs)
            self.scope = await self.style.wait(self._open_scope())
            self.intent = self._intent(values)
            inherited = await self._inherited_record()
            # A call that has been made before was approved then, perhaps under other names.
            is_approved = inherited or self.scope.use_of(self.intent.slot)
            if (action := self.declared.approval) and not is_approved:
                await self.style.wait(self._use_approval(action, values))
            self.tries = Tries(self.declared, self.style, self.ledger, self.intent, self._invoke)
            return await (
                self._cached() if self.declared.kind is Kind.MODEL else self._once(inherited)
            )
        except BaseException as error:
            self.release()
            if isinstance(error, FencedOut | OutcomeUnknown):
                self.ledger.fail(error)
            raise

    def abandon(self) -> None:
        self.ledger.fail(self.tries.unknown("it was still under way when its time ran out"))

    def release(self) -> None:
        if self._reserved:
            self._reserved[0].release(self._reserved[1])
            self._reserved = None

    async def _use_approval(self, action: str, values: dict[str, Any]) -> None:
        path, heritage, paths = self.task.node_path, self.ledger.heritage, []
        if heritage and self.declared.kind is Kind.NODE:
            paths = [path, *await heritage.former_paths(path)]
        effect = self.declared.identity(path)
        await use_approval(self.ledger.grants, action, effect, self.intent.slot, values, paths)

    async def _open_scope(self) -> Scope:
        outer = inside.get()
        if outer is None or outer.execution is not self.execution:
            return await self.ledger.scope_of(self.task, self.execution)
        # When the outer effect is replayed these calls are not made, and must not be missed.
        if outer.scope is None:
            scope = await self.ledger.open_scope(f"{outer.position}/{outer.record.id}")
            outer.scope = outer.scope or scope
        return outer.scope

    def _intent(self, values: dict[str, Any]) -> Intent:
        declared, business_key = self.declared, None
        label = {Kind.NODE: NODE_LABEL, Kind.MODEL: MODEL_LABEL}.get(declared.kind, declared.label)
        if declared.key_fields is not None:
            digest = digest_of(values, declared.label)
            business_key = self._business_key(digest)
            # Two functions of one name may be called in one node.
            slot = Slot(
                self.scope.position, label, digest if label == NODE_LABEL else business_key, 0
            )
            self.scope.reached.add(slot)
        else:
            if declared.kind is Kind.CALL:
                digest = digest_of(values, declared.label)
            else:
                # An edit may change a node's state without making it another execution.
                digest = _hash(encode(values)) if declared.kind is Kind.MODEL else ""
            slot = self.scope.reserve(label, digest)
            self._reserved = self.scope, slot
        return Intent(
            slot=slot,
            kind=declared.kind,
            name=declared.label,
            node=self.task.node_path,
            arguments=payloads.dump(self._shown(values)),
            business_key=business_key,
            ttl=declared.ttl if business_key else 0,
            result_schema=declared.result_type.schema,
        )

    def _business_key(self, digest: str) -> str:
        owner = self.ledger.thread if self.declared.scope == "thread" else None
        return _hash(encode([owner, self.declared.identity(self.task.node_path), digest]))

    def _shown(self, values: dict[str, Any]) -> dict[str, Any]:
        """An operator needs all the arguments to look an effect up, not only its key fields."""
        if self.declared.key_fields is not None:
            values = values | self.declared.storable_arguments(self.args, self.kwargs)
        is_state = self.declared.kind is not Kind.CALL
        # An untracked field may be a secret that its author keeps out of the database.
        hidden = self.ledger.places.unstored_fields(self.task) if is_state else ()
        # Key fields stay whole, since a migration works the key out from them again.
        keys = self.declared.key_fields or ()
        return {k: v if k in keys else shortened(v) for k, v in values.items() if k not in hidden}

    async def _cached(self) -> Any:
        """Repeating a model call only costs money, so it needs no intent."""
        # After a rollback the node's own questions may get other answers.
        if (use := self.scope.use_of(self.intent.slot)) and not use.is_undone:
            return await self._result_of(await self.style.wait(self.store.get(use.effect)))
        result = await self.style.call(self.declared.function, self.args, self.kwargs)
        # If it cannot be stored, saving the node's writes will fail and say why.
        with contextlib.suppress(UnstorableValue):
            await self.style.wait(self.store.remember(self.intent, payloads.dump(result)))
        return result

    async def _inherited_record(self) -> Record | None:
        """This node's effect as an earlier version recorded it, under other names or units."""
        declared, intent, heritage = self.declared, self.intent, self.ledger.heritage
        if not (heritage and intent.business_key and declared.kind is Kind.NODE):
            return None

        def key_of(state: dict[str, Any]) -> str:
            return self._business_key(digest_of(declared.key_in(state), declared.label))

        path, is_global = self.task.node_path, declared.scope == "global"
        try:
            effect = await self.style.wait(
                heritage.find(intent.slot, intent.business_key, path, key_of, is_global=is_global)
            )
        except (StateMismatch, EffectError, UnreadableValue) as error:
            raise self._fail(
                f"Node {self.task.node!r}: nothing was sent, because an earlier version recorded "
                f"{declared.label} and it cannot be told whether that was this effect. {error}"
            ) from error
        return await self.style.wait(self.store.get(effect)) if effect else None

    async def _once(self, inherited: Record | None) -> Any:
        slot, sender = self.intent.slot, uuid.uuid4()
        record = inherited or await self._earlier_record()
        is_own = record is not None
        is_replay = record is not None and record.status == Status.DONE and not inherited
        pause = 0.01
        while True:
            self.ledger.check()
            with self._flying(), contextlib.suppress(Overtaken):
                if record is None:
                    record = await self.style.wait(self.store.claim(self.intent, sender))
                elif record.status == Status.NOT_PERFORMED:
                    taking = self.store.take(
                        record, self.intent, sender, Happening.SENT, not is_own
                    )
                    record = await self.style.wait(taking)
                elif record.is_abandoned:
                    return await self.tries.recover(record, "its worker stopped during the call")
                if record.sender == sender:
                    self.scope.filled[slot] = record.id
                    return await self.tries.perform(record)
            assert record is not None
            if record.status in (Status.DONE, Status.UNKNOWN) and not is_replay:
                record = await self.style.wait(self.store.link(record, slot))
            if record.status == Status.DONE:
                return await self._result_of(record)
            if record.status == Status.UNKNOWN:
                raise self.tries.unknown("another run made the same call, and got no result")
            if record.status == Status.STARTED:
                await self.style.sleep(pause := min(pause * 2, 0.25))
                record = await self.style.wait(self.store.get(record.id))

    async def _earlier_record(self) -> Record | None:
        slot = self.intent.slot
        if slot in self.scope.filled:
            return await self.style.wait(self.store.get(self.scope.filled[slot]))
        use = self.scope.use_of(slot)
        is_other_execution = (
            use and use.is_undone and not payloads.are_same(use.arguments, self.intent.arguments)
        )
        if use is None or (is_other_execution and slot.label == NODE_LABEL and not use.is_keyed):
            await self._check_is_new()
            return None
        record = await self.style.wait(self.store.get(use.effect))
        if record.status == Status.NOT_PERFORMED and record.result and use.is_followed:
            # The node acted on this refusal, perhaps by paying another way.
            raise refusal_in(record.result)
        return record

    async def _check_is_new(self) -> None:
        """A node that calls with other arguments than last time may well mean the same effect."""
        if self.declared.kind is Kind.NODE:
            return
        older: list[Slot] = []
        if self.intent.business_key and self.ledger.heritage and self.scope.earlier:
            # A migration may have changed the unit of what this call is keyed by.
            slots = await self.style.wait(self.ledger.heritage.keyed_slots(self.scope.position))
            older = [slot for slot in slots if slot.label == self.intent.slot.label]
        give_up_at = time.monotonic() + WAIT_FOR_SIBLINGS
        while unreached := self._unreached(older):
            if time.monotonic() > give_up_at:
                raise self._fail(
                    f"Node {self.task.node!r} called {unreached[0].label} earlier in this "
                    f"step, and now calls {self.declared.label} with other arguments. Nothing "
                    "was sent. If an argument varies between tries, as a time or a random id "
                    "does, name the others in key_fields. New input starts a fresh turn."
                )
            await self.style.sleep(0.01)

    def _unreached(self, older: list[Slot]) -> list[Slot]:
        if self.intent.business_key:
            return [slot for slot in older if slot not in self.scope.reached]
        return [use.slot for use in self.scope.unreached()]

    async def _invoke(self, record: Record, function: Any) -> Any:
        token = inside.set(Inside(record, self.execution, self.scope.position))
        try:
            return await self.style.call(function, self.args, self.kwargs)
        finally:
            inside.reset(token)

    @contextlib.contextmanager
    def _flying(self) -> Iterator[None]:
        was_in_flight, self.is_in_flight = self.is_in_flight, True
        try:
            with self.ledger.in_flight():
                yield
        finally:
            self.is_in_flight = was_in_flight

    async def _result_of(self, record: Record) -> Any:
        assert record.result is not None
        if payloads.are_same(record.result, payloads.dump(ERASED)):
            raise self._fail(
                f"Node {self.task.node!r}: {self.declared.label} has already happened with this "
                "key, in a thread that has been erased with the result. Nothing was sent."
            )
        try:
            result = payloads.load(record.result)
            if not record.is_result_typed:
                result = self.declared.result_type.from_plain(result)
            is_update = self.declared.kind is Kind.NODE or isinstance(result, Command)
            if is_update and (heritage := self.ledger.heritage):
                migrating = heritage.migrated(
                    record.id, record.shape_id, self.task.node_path, result
                )
                result = await self.style.wait(migrating)
        except (UnreadableValue, ValidationError, StateMismatch) as error:
            raise self._fail(
                f"Node {self.task.node!r}: {self.declared.label} has happened, but the code as "
                f"deployed cannot take its recorded result. {error}"
            ) from error
        return addressed_to(result, self.declared.tool_call_id(self.args, self.kwargs))

    def _fail(self, message: str) -> BaseException:
        """End the run. A handler that took this for a failed call might make the call afresh."""
        return self.ledger.fail(EffectError(message))


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def shortened(value: Any) -> Any:
    data = encode(value)
    return (
        value if len(data) <= LARGEST_SHOWN_FIELD else f"({len(data):,} bytes, {_hash(data)[:16]})"
    )
