"""Decides whether a call after a rewind repeats one that the thread has made before."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from langgraph.types import Command

from consistency.base import payloads
from consistency.base.values.errors import UnreadableValue
from consistency.effects.errors import EffectError
from consistency.effects.intents import matches_recorded
from consistency.effects.records import EffectKind, PastCall, Status, Use
from consistency.effects.replay import Replay
from consistency.schemas.errors import StateMismatch
from consistency.schemas.reads import fields_read


class AmbiguousMatch(Exception):
    """The call may be the earlier one, and may be a new one. The message says why."""


@dataclass(frozen=True)
class SameCall:
    replay: Replay
    # The call's arguments, or the node's state.
    values: Mapping[str, Any]

    async def find(self) -> Use | None:
        """Return the earlier use whose outcome this call gets. If in doubt, end the run."""
        replay, ledger = self.replay, self.replay.ledger
        if not (uses := ledger.places.rewind.uses):
            return None
        doubt, declined = None, []
        for past in await replay.runner.wait(ledger.past_calls.like(replay.intent.slot, uses)):
            try:
                if not await self._is_same(past):
                    continue
            except (AmbiguousMatch, StateMismatch, UnreadableValue) as error:
                doubt = doubt or (past.use.status == Status.DONE and error)
                continue
            is_declined = past.use.status == Status.NOT_PERFORMED
            if is_declined and not past.use.is_followed:
                # Last choice: this call would be sent again, though a later turn may have done it.
                declined.append(past)
            # A refusal that the node acted on is raised again at each try, so it stays.
            elif is_declined or ledger.past_calls.take(past):
                return past.use
        if doubt:
            raise ledger.fail(
                EffectError(
                    f"Node {replay.task.node!r}: nothing was sent. {replay.declared.label} was "
                    "done before the thread went back, and it cannot be told whether this is the "
                    f"same call. {doubt} To send it, continue with repeat_effects. To have such "
                    "calls told apart, give the effect key_fields."
                )
            )
        return next((past.use for past in declined if ledger.past_calls.take(past)), None)

    async def _is_same(self, past: PastCall) -> bool:
        declared = self.replay.declared
        if declared.kind is EffectKind.NODE and declared.key_fields is None:
            return not past.use.is_keyed and await self._has_same_state(past)
        if past.use.slot.digest == self.replay.intent.slot.digest:
            return True
        if declared.kind is EffectKind.CALL and await self._is_migrated(past):
            raise AmbiguousMatch("A migration since then may have changed its arguments' form.")
        return False

    async def _has_same_state(self, past: PastCall) -> bool:
        """A node's arguments are the fields that it reads."""
        replay, rewind = self.replay, self.replay.ledger.places.rewind
        recorded = payloads.load(past.arguments)
        is_old = await self._is_migrated(past)
        if is_old and (earlier_versions := replay.ledger.earlier_versions):
            migrating = earlier_versions.migrated_state(past.shape, replay.task.node_path, recorded)
            recorded = await replay.runner.wait(migrating)
        read = fields_read(replay.declared.function, self.values)
        differing = {
            name
            for name in ({*recorded, *self.values} if read is None else read)
            if not matches_recorded(self.values.get(name), recorded.get(name))
        }
        is_revisited = past.id not in rewind.undone
        if differing and is_revisited:
            differing -= await self._written_by(past) - rewind.edited
        is_meant = bool(differing & rewind.edited) if is_revisited else True
        if differing and (read is None or is_old or not is_meant):
            raise AmbiguousMatch(f"The state differs in {', '.join(sorted(differing))}.")
        return not differing

    async def _is_migrated(self, past: PastCall) -> bool:
        earlier_versions = self.replay.ledger.earlier_versions
        return bool(
            earlier_versions
            and await self.replay.runner.wait(earlier_versions.is_migrated(past.shape))
        )

    async def _written_by(self, past: PastCall) -> set[str]:
        """The fields that the node's own result wrote. They do not count as changed arguments."""
        if past.use.status != Status.DONE:
            return set()
        record = await self.replay.runner.wait(self.replay.ledger.store.get(past.use.effect))
        result = await self.replay.result_of(record)
        update = result.update if isinstance(result, Command) else result
        return set(update if isinstance(update, Mapping) else getattr(update, "__dict__", ()))
