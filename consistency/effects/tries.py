"""Calling an effect whose intent is stored, and what to do when no answer comes."""

import contextlib
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from langgraph.errors import GraphInterrupt

from consistency.base import payloads
from consistency.base.locks.errors import FencedOut
from consistency.base.values.codec import decode, encode
from consistency.base.values.errors import UnreadableValue, UnstorableValue
from consistency.base.values.jsonform import to_plain
from consistency.effects.declaration import Declaration
from consistency.effects.errors import NotPerformed, OutcomeUnknown
from consistency.effects.ledger import Ledger
from consistency.effects.provider_keys import is_reply
from consistency.effects.records import EffectEventKind, EffectRecord, Intent, Status
from consistency.effects.sync_async import AsyncRunner

RESEND_PAUSES = (0.2, 0.5, 1.0, 2.0, 4.0)


class NoAnswer(Exception):
    """A try ended without showing whether the effect happened."""

    def __init__(self, cause: str, *, is_over: bool = True) -> None:
        super().__init__(cause)
        self.is_over = is_over


class Overtaken(Exception):
    """A parallel call with the same key has taken the effect over."""


@dataclass(frozen=True)
class Tries:
    declared: Declaration
    runner: AsyncRunner
    ledger: Ledger
    intent: Intent
    # Calls a function with the effect's arguments, and makes `idempotency_key()` work inside it.
    invoke: Callable[[EffectRecord, Any], Awaitable[Any]]

    async def perform(self, record: EffectRecord) -> Any:
        try:
            return await self._send(record, is_first=True)
        except NoAnswer as no_answer:
            cause, is_over = str(no_answer), no_answer.is_over
        return await self.recover(record, cause, is_over=is_over)

    async def recover(self, record: EffectRecord, cause: str, *, is_over: bool = False) -> Any:
        """The effect may have happened. Follow `on_unknown` to find out.

        `is_over` means that every try got a reply. If not, one may arrive after a lookup found
        none.
        """
        policy = self.declared.on_unknown
        for pause in () if policy == "ask" else RESEND_PAUSES:
            await self.runner.sleep(pause)
            try:
                if isinstance(policy, str):
                    await self._check_is_remembered(record, cause)
                    record = await self._take_over(record, EffectEventKind.SENT)
                    return await self._send(record, is_first=False)
                record = await self._take_over(record, EffectEventKind.ASKED)
                if answer := await self._look_up(record, policy):
                    return answer[0]
                record = await self._take_over(record, EffectEventKind.SENT, is_undone=is_over)
                return await self._send(record, is_first=True)
            except NoAnswer as no_answer:
                cause, is_over = str(no_answer), is_over and no_answer.is_over
        raise self.unknown(cause)

    def unknown(self, cause: str) -> OutcomeUnknown:
        return OutcomeUnknown(
            f"Node {self.intent.node!r}: {self.intent.name} may or may not have happened, since "
            f"{cause.rstrip('.')}. An operator must settle it in the effect ledger."
        )

    async def _check_is_remembered(self, record: EffectRecord, cause: str) -> None:
        age = (await self.runner.wait(self.ledger.store.get(record.id))).seconds_since_sent
        if age > self.declared.provider_memory:
            raise self.unknown(f"{cause}, too long ago for the provider to know its key")

    async def _take_over(
        self, record: EffectRecord, why: EffectEventKind, is_undone: bool = False
    ) -> EffectRecord:
        sender = uuid.uuid4()
        taking = self.ledger.store.take(record, self.intent, sender, why, is_undone)
        record = await self.runner.wait(taking)
        if record.sender != sender:
            raise Overtaken
        return record

    async def _send(self, record: EffectRecord, *, is_first: bool) -> Any:
        """After an earlier try with no answer, a refusal shows only that this try did nothing."""
        try:
            result = await self.invoke(record, self.declared.function)
        except BaseException as error:
            if isinstance(error, FencedOut) or error is self.ledger.failure:
                raise  # From an effect inside this one.
            if is_first and isinstance(error, (NotPerformed, *self.declared.harmless)):
                detail = _describe(error, keep=True)
                await self._conclude(
                    record, EffectEventKind.DECLINED, detail, Status.NOT_PERFORMED, True
                )
                raise
            detail, is_over = _describe(error), is_reply(error)
            await self._conclude(record, EffectEventKind.RAISED, detail, Status.STARTED, is_over)
            if isinstance(error, GraphInterrupt):
                raise self.unknown(
                    "it paused for a question. interrupt() and request_approval() cannot be used "
                    "inside an effect: ask in an earlier node, or before an idempotent_call"
                ) from None
            if not isinstance(error, Exception | OutcomeUnknown):
                raise self.unknown("it was stopped during the call") from error
            raise NoAnswer(f"it raised {_in_words(error)}", is_over=is_over) from error
        return await self._record_result(record, result)

    async def _look_up(self, record: EffectRecord, look_up: Any) -> tuple[Any] | None:
        """The result in a tuple, or None if the provider says that nothing happened."""
        try:
            result = await self.invoke(record, look_up)
        except NotPerformed as error:
            await self._conclude(record, EffectEventKind.DECLINED, _describe(error), Status.STARTED)
            return None
        except Exception as error:
            await self._conclude(record, EffectEventKind.RAISED, _describe(error), Status.STARTED)
            raise NoAnswer(f"asking the provider raised {_in_words(error)}") from error
        if result is None:
            # It could mean "not found" as easily as "done", so it means neither.
            raise self.unknown("on_unknown returned None, not a result or NotPerformed")
        return (await self._record_result(record, result),)

    async def _record_result(self, record: EffectRecord, result: Any) -> Any:
        try:
            payload = payloads.dump(result)
        except UnstorableValue as error:
            await self._conclude(
                record, EffectEventKind.UNSTORABLE, _describe(error), Status.STARTED
            )
            raise OutcomeUnknown(
                f"Node {self.intent.node!r}: {self.intent.name} was performed, but its result is "
                f"lost. {error} An operator must give the result in the effect ledger."
            ) from None
        await self._conclude(record, EffectEventKind.RETURNED, payload, Status.DONE)
        return result

    async def _conclude(
        self,
        record: EffectRecord,
        what: EffectEventKind,
        detail: bytes,
        then: Status,
        spends_key: bool = False,
    ) -> None:
        await self.runner.wait(self.ledger.store.conclude(record, what, detail, then, spends_key))


def refusal_in(detail: bytes) -> Exception:
    """The exception with which an effect declined, as nearly as it could be stored."""
    described = payloads.load(detail)
    with contextlib.suppress(UnreadableValue, KeyError):
        error: Exception = decode(described["exception"])
        return error
    return NotPerformed(f"{described['error']}: {described['message']}")


def _describe(error: BaseException, *, keep: bool = False) -> bytes:
    described = to_plain(error)
    with contextlib.suppress(UnstorableValue):
        described["exception"] = encode(error) if keep else None
    return payloads.dump(described)


def _in_words(error: BaseException) -> str:
    return "{error}: {message}".format(**to_plain(error)).rstrip(": ")
