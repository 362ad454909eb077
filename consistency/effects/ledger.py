"""What one attempt of a run knows about its effects."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from langgraph.config import get_config
from langgraph.runtime import ExecutionInfo, get_runtime

from consistency.base.locks.errors import FencedOut
from consistency.base.run_context import from_run
from consistency.effects.earlier_versions import EarlierVersions
from consistency.effects.errors import EffectError
from consistency.effects.past_calls import PastCalls
from consistency.effects.permission import GrantStore
from consistency.effects.places import CallingTask, Places
from consistency.effects.records import EffectStore, Slot, Status, Use

# Seconds for which a cancel, a timeout or a drain waits for an effect that is in flight.
GRACE = 10.0
# Longer than any commit that is not held up by an outage.
WAIT_FOR_CHECKPOINT = 60.0
# A slot's label for a node or a model. No name is needed, since the position names the node.
NODE_LABEL, MODEL_LABEL = "(node)", "(model)"


@dataclass
class TaskCalls:
    """The calls of one execution of a task, or of an effect with effects inside it."""

    position: str
    # What earlier executions recorded here.
    earlier: dict[Slot, Use]
    # The slots that this execution has reached.
    reached: set[Slot] = field(default_factory=set)
    # The slots that this execution has filled, with the ids of their effects.
    filled: dict[Slot, int] = field(default_factory=dict)
    _in_use: set[Slot] = field(default_factory=set)
    # Sync tools run in parallel, on threads.
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def reserve(self, label: str, digest: str) -> Slot:
        slot = Slot(self.position, label, digest, 0)
        with self._lock:
            while slot in self._in_use:
                slot = slot._replace(ordinal=slot.ordinal + 1)
            self._in_use.add(slot)
            self.reached.add(slot)
        return slot

    def release(self, slot: Slot) -> None:
        """Free a slot whose call gave no result, so that the next equal call is its retry."""
        self._in_use.discard(slot)

    def unreached(self) -> list[Use]:
        """Calls that may have acted before, and that this execution has not made again."""
        return [
            use
            for use in self.earlier.values()
            if use.slot not in self.reached
            and use.status != Status.NOT_PERFORMED
            and not (use.is_keyed or use.slot.label in (NODE_LABEL, MODEL_LABEL))
        ]


class Ledger:
    """Nodes find the ledger in the run context. Once `failure` is set, no step is stored."""

    def __init__(
        self, store: EffectStore, grants: GrantStore, thread: int, check_saver: Callable[[], None]
    ) -> None:
        self.store = store
        self.grants = grants
        self.thread = thread
        self.places = Places(thread)
        self.past_calls = PastCalls(store)
        # None where a graph has had only one version, as in tests.
        self.earlier_versions: EarlierVersions | None = None
        # Called in the task, before a call that has no record yet. It raises to stop the call.
        self.check_new_call: Callable[[], None] = lambda: None
        self.failure: BaseException | None = None
        self._halted_at: float | None = None
        self._check_saver = check_saver
        self._in_flight: set[object] = set()
        # Keyed by the `id()` of a try's `ExecutionInfo`, which is kept so that the id is not
        # reused.
        self._scopes: dict[int, tuple[object, TaskCalls]] = {}

    @property
    def has_been_called(self) -> bool:
        return bool(self._scopes or self.failure)

    def fail(self, error: BaseException) -> BaseException:
        self.failure = self.failure or error
        return error

    def check_storable(self) -> None:
        """A node that went on past an unknown outcome must not count as finished."""
        if self.failure:
            raise self.failure

    def check(self) -> None:
        """Raise if no effect may begin."""
        self.check_storable()
        if self._halted_at:
            raise FencedOut
        self._check_saver()

    @contextlib.contextmanager
    def in_flight(self) -> Iterator[None]:
        self._in_flight.add(call := object())
        try:
            yield
        finally:
            self._in_flight.discard(call)

    def grace_ends_at(self) -> float:
        return (self._halted_at or time.monotonic()) + GRACE

    async def wind_down(self) -> bool:
        """Start no more effects, and wait up to `GRACE` for those in flight. True if any were."""
        self._halted_at = self._halted_at or time.monotonic()
        had_any = bool(self._in_flight)
        while self._in_flight and time.monotonic() < self.grace_ends_at():
            await asyncio.sleep(0.01)
        return had_any

    async def scope_of(self, task: CallingTask, execution: ExecutionInfo) -> TaskCalls:
        if id(execution) not in self._scopes:
            # Crash recovery can find an effect's record only if its checkpoint has been stored.
            give_up_at = time.monotonic() + WAIT_FOR_CHECKPOINT
            while not self.places.is_stored(task, execution.checkpoint_id):
                self.check()
                if time.monotonic() > give_up_at:
                    raise EffectError(
                        f"The checkpoint before node {task.node!r} has not been stored. "
                        'A subgraph with effects cannot be invoked with durability="exit".'
                    )
                await asyncio.sleep(0.002)
            scope = await self.open_scope(self.places.position(task))
            self._scopes.setdefault(id(execution), (execution, scope))
        return self._scopes[id(execution)][1]

    async def open_scope(self, position: str) -> TaskCalls:
        return TaskCalls(position, {use.slot: use for use in await self.store.uses_at(position)})


def current_task() -> tuple[Ledger, CallingTask, ExecutionInfo] | None:
    """None outside a node that a worker, or `consistency.testing`, is running."""
    ledger = from_run(Ledger)
    runtime = ledger and get_runtime()
    if ledger and runtime and runtime.execution_info:
        return ledger, CallingTask.of(get_config()), runtime.execution_info
    return None
