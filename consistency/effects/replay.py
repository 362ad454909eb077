"""Recognising a call that has been made before, and reading its recorded result."""

import shlex
import time
from dataclasses import dataclass
from typing import Any

from langgraph.types import Command
from pydantic import ValidationError

from consistency.base import payloads
from consistency.base.values.errors import UnreadableValue
from consistency.effects.declaration import Declaration
from consistency.effects.errors import EffectError
from consistency.effects.intents import business_key
from consistency.effects.keys import digest_of
from consistency.effects.ledger import Ledger, TaskCalls
from consistency.effects.places import CallingTask
from consistency.effects.records import ERASED, EffectKind, EffectRecord, Intent, Slot, Status, Use
from consistency.effects.sync_async import AsyncRunner
from consistency.effects.tries import refusal_in
from consistency.schemas.errors import StateMismatch

# How long a new call waits for calls made in parallel with it to be recognised.
WAIT_FOR_SIBLINGS = 2.0


@dataclass(frozen=True)
class Replay:
    declared: Declaration
    runner: AsyncRunner
    ledger: Ledger
    task: CallingTask
    scope: TaskCalls
    intent: Intent

    async def inherited_record(self) -> EffectRecord | None:
        """This node's effect as an earlier version recorded it, under other names or units."""
        declared, intent = self.declared, self.intent
        earlier_versions = self.ledger.earlier_versions
        if not (earlier_versions and intent.business_key and declared.kind is EffectKind.NODE):
            return None

        def key_of(state: dict[str, Any]) -> str:
            digest = digest_of(declared.key_in(state), declared.label)
            return business_key(declared, self.ledger.thread, self.task.node_path, digest)

        path, is_global = self.task.node_path, declared.scope == "global"
        try:
            effect = await self.runner.wait(
                earlier_versions.find(intent, path, key_of, is_global=is_global)
            )
        except (StateMismatch, EffectError, UnreadableValue) as error:
            raise self._fail(
                f"Node {self.task.node!r}: nothing was sent, because an earlier version recorded "
                f"{declared.label} and it cannot be told whether that was this effect. {error}"
            ) from error
        return await self.runner.wait(self.ledger.store.get(effect)) if effect else None

    async def erased_record(self, key: dict[str, Any]) -> EffectRecord | None:
        """Like `inherited_record`, for an erased thread's effect, whose key fields are gone.

        This call's key fields are migrated backwards instead. If that is impossible, the run ends.
        """
        declared, intent = self.declared, self.intent
        earlier_versions = self.ledger.earlier_versions
        if not (earlier_versions and intent.is_global and declared.kind is EffectKind.NODE):
            return None
        formers = await self.runner.wait(
            earlier_versions.erased_versions(intent, self.task.node_path, key)
        )
        keys = [
            business_key(declared, self.ledger.thread, path, digest_of(fields, declared.label))
            for path, fields in formers
            if fields is not None
        ]
        if effect := await self.runner.wait(earlier_versions.by_keys(intent, keys)):
            return await self.runner.wait(self.ledger.store.get(effect))
        if len(keys) < len(formers):
            await self.stop_in_doubt(
                "in a thread that has been erased, under a key that a migration may have changed",
                " To let all such calls through, run `interlock state accept-erased "
                f"--effect {shlex.quote(declared.label)}`.",
            )
        return None

    async def stop_in_doubt(self, where: str, advice: str = "") -> None:
        """End the run if the call may repeat one that has no usable record. A person decides."""
        if not await self.runner.wait(self.ledger.store.may_repeat_unrecorded(self.intent)):
            raise self._fail(
                f"Node {self.task.node!r}: nothing was sent. This call of {self.declared.label} "
                f"may have been made before, {where}. Check with the provider. To send it, "
                f"continue with repeat_effects.{advice}"
            )

    async def earlier_record(self, use: Use | None) -> EffectRecord | None:
        """`use` is the same call's use from an earlier execution, if there was one."""
        slot = self.intent.slot
        if slot in self.scope.filled:
            return await self.runner.wait(self.ledger.store.get(self.scope.filled[slot]))
        if use is None:
            await self._check_is_new()
            return None
        record = await self.runner.wait(self.ledger.store.get(use.effect))
        if record.status == Status.NOT_PERFORMED and record.result and use.is_followed:
            # The node acted on this refusal, perhaps by paying another way.
            raise refusal_in(record.result)
        return record

    async def _check_is_new(self) -> None:
        """End the run if a node retries with other arguments: it may mean the same effect."""
        if self.declared.kind is EffectKind.NODE:
            return
        older: list[Slot] = []
        if self.intent.business_key and self.ledger.earlier_versions and self.scope.earlier:
            # A migration may have changed the unit of what this call is keyed by.
            slots = await self.runner.wait(
                self.ledger.earlier_versions.keyed_slots(self.scope.position)
            )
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
            await self.runner.sleep(0.01)

    def _unreached(self, older: list[Slot]) -> list[Slot]:
        if self.intent.business_key:
            return [slot for slot in older if slot not in self.scope.reached]
        return [use.slot for use in self.scope.unreached()]

    async def result_of(self, record: EffectRecord) -> Any:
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
            is_update = self.declared.kind is EffectKind.NODE or isinstance(result, Command)
            if is_update and (earlier_versions := self.ledger.earlier_versions):
                migrating = earlier_versions.migrated(
                    record.id, record.shape_id, self.task.node_path, result
                )
                result = await self.runner.wait(migrating)
        except (UnreadableValue, ValidationError, StateMismatch) as error:
            raise self._fail(
                f"Node {self.task.node!r}: {self.declared.label} has happened, but the code as "
                f"deployed cannot take its recorded result. {error}"
            ) from error
        return result

    def _fail(self, message: str) -> BaseException:
        """End the run. A handler that took this for a failed call might make the call afresh."""
        return self.ledger.fail(EffectError(message))
