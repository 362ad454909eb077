"""One call of an effect: replay it, wait for it, or perform it with its intent stored first."""

import contextlib
import hashlib
import time
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from langgraph.errors import GraphInterrupt
from langgraph.runtime import ExecutionInfo

from consistency import payloads
from consistency.effects.declaration import Declaration
from consistency.effects.errors import EffectError, NotPerformed, OutcomeUnknown
from consistency.effects.keys import digest_of
from consistency.effects.ledger import MODEL_LABEL, NODE_LABEL, Ledger, Scope
from consistency.effects.places import Task
from consistency.effects.records import Happening, Intent, Kind, Record, Slot, Status
from consistency.effects.styles import Style
from consistency.locks.errors import FencedOut
from consistency.values.codec import decode, encode
from consistency.values.errors import UnreadableValue, UnstorableValue
from consistency.values.jsonform import to_plain

RESEND_PAUSES = (0.2, 0.5, 1.0, 2.0, 4.0)
# How long a new call waits for calls made in parallel with it to be recognised.
WAIT_FOR_SIBLINGS = 2.0
# The record names a larger field of a node's state by its digest.
LARGEST_SHOWN_FIELD = 2048


@dataclass
class Inside:
    """The effect that is being performed."""

    record: Record
    execution: ExecutionInfo
    position: str
    scope: Scope | None = None


inside: ContextVar[Inside | None] = ContextVar("inside_effect", default=None)


class NoAnswer(Exception):
    """A try ended without showing whether the effect happened."""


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
            return await (self._cached() if self.declared.kind is Kind.MODEL else self._once())
        except BaseException as error:
            self.release()
            if isinstance(error, FencedOut | OutcomeUnknown):
                self.ledger.fail(error)
            raise

    def abandon(self) -> None:
        self.ledger.fail(self._unknown("it was still under way when its time ran out"))

    def release(self) -> None:
        if self._reserved:
            self._reserved[0].release(self._reserved[1])
            self._reserved = None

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
            owner = self.ledger.thread if declared.scope == "thread" else None
            digest = digest_of(values, declared.label)
            business_key = _hash(encode([owner, declared.identity(self.task.node_path), digest]))
            # Two functions of one name may be called in one node.
            slot = Slot(
                self.scope.position, label, digest if label == NODE_LABEL else business_key, 0
            )
        else:
            if declared.kind is Kind.CALL:
                digest = digest_of(values, declared.label)
            else:
                # An edit may change a node's state without making it another execution.
                digest = _hash(encode(values)) if declared.kind is Kind.MODEL else ""
                values = {name: _shown(value) for name, value in values.items()}
            slot = self.scope.reserve(label, digest)
            self._reserved = self.scope, slot
        return Intent(
            slot=slot,
            kind=declared.kind,
            name=declared.label,
            node=self.task.node_path,
            arguments=payloads.dump(values),
            business_key=business_key,
            ttl=declared.ttl if business_key else 0,
            result_schema=declared.result_schema,
        )

    async def _cached(self) -> Any:
        """Repeating a model call only costs money, so it needs no intent."""
        if use := self.scope.use_of(self.intent.slot):
            return self._result_of(await self.style.wait(self.store.get(use.effect)))
        result = await self.style.call(self.declared.function, self.args, self.kwargs)
        # If it cannot be stored, saving the node's writes will fail and say why.
        with contextlib.suppress(UnstorableValue):
            await self.style.wait(self.store.remember(self.intent, payloads.dump(result)))
        return result

    async def _once(self) -> Any:
        slot, sender = self.intent.slot, uuid.uuid4()
        record = await self._earlier_record()
        is_own = record is not None
        is_replay = record is not None and record.status == Status.DONE
        pause = 0.01
        while True:
            self.ledger.check()
            with self._flying():
                if record is None:
                    record = await self.style.wait(self.store.claim(self.intent, sender))
                elif record.status == Status.NOT_PERFORMED:
                    record = await self._take(record, sender, Happening.SENT, is_new=not is_own)
                elif record.is_abandoned:
                    return await self._recover(record, "its worker stopped during the call")
                if record.sender == sender:
                    self.scope.filled[slot] = record.id
                    return await self._perform(record)
            if record.status in (Status.DONE, Status.UNKNOWN) and not is_replay:
                record = await self.style.wait(self.store.link(record, slot))
            if record.status == Status.DONE:
                return self._result_of(record)
            if record.status == Status.UNKNOWN:
                raise self._unknown("another run made the same call, and got no result")
            if record.status == Status.STARTED and not record.is_abandoned:
                await self.style.sleep(pause := min(pause * 2, 0.25))
                record = await self.style.wait(self.store.get(record.id))

    async def _earlier_record(self) -> Record | None:
        slot = self.intent.slot
        if slot in self.scope.filled:
            return await self.style.wait(self.store.get(self.scope.filled[slot]))
        use = self.scope.use_of(slot)
        is_other_execution = use and use.is_undone and use.arguments != self.intent.arguments
        if use is None or (is_other_execution and slot.label == NODE_LABEL and not use.is_keyed):
            await self._check_is_new()
            return None
        record = await self.style.wait(self.store.get(use.effect))
        if record.status == Status.NOT_PERFORMED and record.result and use.is_followed:
            # The node acted on this refusal, perhaps by paying another way.
            raise _declined(record.result)
        return record

    async def _check_is_new(self) -> None:
        """A node that calls with other arguments than last time may well mean the same effect."""
        if self.intent.business_key or self.declared.kind is Kind.NODE:
            return
        give_up_at = time.monotonic() + WAIT_FOR_SIBLINGS
        while unreached := self.scope.unreached():
            if time.monotonic() > give_up_at:
                raise EffectError(
                    f"Node {self.task.node!r} called {unreached[0].slot.label} earlier in this "
                    f"step, and now calls {self.declared.label} with other arguments. Nothing "
                    "was sent. If an argument varies between tries, as a time or a random id "
                    "does, name the others in key_fields. New input starts a fresh turn."
                )
            await self.style.sleep(0.01)

    async def _perform(self, record: Record) -> Any:
        try:
            return await self._try(record, self.declared.function, is_first=True)
        except NoAnswer as no_answer:
            cause = str(no_answer)
        return await self._recover(record, cause)

    async def _recover(self, record: Record, cause: str) -> Any:
        """The effect may have happened. Find out, if the author has said how."""
        policy = self.declared.on_unknown
        for pause in () if policy == "ask" else RESEND_PAUSES:
            await self.style.sleep(pause)
            why = Happening.SENT if policy == "retry" else Happening.ASKED
            age = (await self.style.wait(self.store.get(record.id))).seconds_since_sent
            if policy == "retry" and age > self.declared.provider_memory:
                raise self._unknown(f"{cause}, too long ago for the provider to know its key")
            record = await self._take(record, sender := uuid.uuid4(), why)
            if record.sender != sender:
                return await self._once()  # A parallel call with the same key got there first.
            try:
                if isinstance(policy, str):
                    return await self._try(record, self.declared.function, is_first=False)
                if answer := await self._ask(record, policy):
                    return answer[0]
                record = await self._take(record, uuid.uuid4(), Happening.SENT)
                return await self._try(record, self.declared.function, is_first=True)
            except NoAnswer as no_answer:
                cause = str(no_answer)
        raise self._unknown(cause)

    async def _try(self, record: Record, function: Any, *, is_first: bool) -> Any:
        """After an earlier try with no answer, a refusal shows only that this try did nothing."""
        try:
            result = await self._invoke(record, function)
        except BaseException as error:
            if isinstance(error, FencedOut) or error is self.ledger.failure:
                raise  # From an effect inside this one.
            if is_first and isinstance(error, (NotPerformed, *self.declared.harmless)):
                detail = _describe(error, keep=True)
                await self._conclude(record, Happening.DECLINED, detail, Status.NOT_PERFORMED)
                raise
            await self._conclude(record, Happening.RAISED, _describe(error), Status.STARTED)
            if isinstance(error, GraphInterrupt):
                raise self._unknown(
                    "it paused for a question. interrupt() and request_approval() cannot be used "
                    "inside an effect: ask in an earlier node, or before an idempotent_call"
                ) from None
            if not isinstance(error, Exception | OutcomeUnknown):
                raise self._unknown("it was stopped during the call") from error
            raise NoAnswer(f"it raised {type(error).__name__}: {error}") from error
        return await self._record_result(record, result)

    async def _ask(self, record: Record, look_up: Any) -> tuple[Any] | None:
        """The result in a tuple, or None if the provider says that nothing happened."""
        try:
            result = await self._invoke(record, look_up)
        except NotPerformed as error:
            await self._conclude(record, Happening.DECLINED, _describe(error), Status.STARTED)
            return None
        except Exception as error:
            await self._conclude(record, Happening.RAISED, _describe(error), Status.STARTED)
            raise NoAnswer(f"asking the provider raised {type(error).__name__}: {error}") from error
        if result is None:
            # It could mean "not found" as easily as "done", so it means neither.
            raise self._unknown("on_unknown returned None, not a result or NotPerformed")
        return (await self._record_result(record, result),)

    async def _invoke(self, record: Record, function: Any) -> Any:
        token = inside.set(Inside(record, self.execution, self.scope.position))
        try:
            return await self.style.call(function, self.args, self.kwargs)
        finally:
            inside.reset(token)

    async def _record_result(self, record: Record, result: Any) -> Any:
        try:
            payload = payloads.dump(result)
        except UnstorableValue as error:
            await self._conclude(record, Happening.UNSTORABLE, _describe(error), Status.STARTED)
            raise OutcomeUnknown(
                f"Node {self.task.node!r}: {self.declared.label} was performed, but its result is "
                f"lost. {error} An operator must give the result in the effect ledger."
            ) from None
        await self._conclude(record, Happening.RETURNED, payload, Status.DONE)
        return result

    async def _take(
        self, record: Record, sender: uuid.UUID, why: Happening, *, is_new: bool = False
    ) -> Record:
        return await self.style.wait(self.store.take(record, self.intent, sender, why, is_new))

    async def _conclude(self, record: Record, what: Happening, detail: bytes, then: Status) -> None:
        await self.style.wait(self.store.conclude(record, what, detail, then))

    @contextlib.contextmanager
    def _flying(self) -> Iterator[None]:
        was_in_flight, self.is_in_flight = self.is_in_flight, True
        try:
            with self.ledger.in_flight():
                yield
        finally:
            self.is_in_flight = was_in_flight

    def _result_of(self, record: Record) -> Any:
        assert record.result is not None
        result = payloads.load(record.result)
        return result if record.is_result_typed else self.declared.typed(result)

    def _unknown(self, cause: str) -> OutcomeUnknown:
        return OutcomeUnknown(
            f"Node {self.task.node!r}: {self.declared.label} may or may not have happened, since "
            f"{cause.rstrip('.')}. An operator must settle it in the effect ledger."
        )


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _shown(value: Any) -> Any:
    data = encode(value)
    return (
        value if len(data) <= LARGEST_SHOWN_FIELD else f"({len(data):,} bytes, {_hash(data)[:16]})"
    )


def _describe(error: BaseException, *, keep: bool = False) -> bytes:
    described = to_plain(error)
    with contextlib.suppress(UnstorableValue):
        described["exception"] = encode(error) if keep else None
    return payloads.dump(described)


def _declined(detail: bytes) -> Exception:
    described = payloads.load(detail)
    with contextlib.suppress(UnreadableValue, KeyError):
        error: Exception = decode(described["exception"])
        return error
    return NotPerformed(f"{described['error']}: {described['message']}")
