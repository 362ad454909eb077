"""Each function removes one guard from the process that calls it."""

import uuid
from types import SimpleNamespace

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.locks import fence
from consistency.effects import store
from consistency.queue import claims, watch
from consistency.records.runs.spec import RunSpec
from consistency.storage.checkpoints import commit
from portal.worker.runner import Runner

FENCE_CHECKS = {
    commit: " AND fence = claimed.fence",
    store: " AND fence = %(fence)s",
    fence: " AND fence = %(fence)s",
}


def remove_fence():
    """Let this process write checkpoints and claim effects on threads that it has lost."""
    for module, check in FENCE_CHECKS.items():
        names = [name for name, sql in vars(module).items() if type(sql) is str and check in sql]
        assert names, f"{module.__name__} no longer has the SQL that the mutation removes."
        for name in names:
            setattr(module, name, getattr(module, name).replace(check, ""))

    # The heartbeat compares fences too. Left alone, it would race with the stale writes.
    on_heartbeat = Runner.on_heartbeat

    def keep_lost_runs(runner, asked_at, owned):
        held = [SimpleNamespace(fence=number, stop="") for number in runner.in_flight]
        on_heartbeat(runner, asked_at, [*held, *owned])

    Runner.on_heartbeat = keep_lost_runs


def remove_eras():
    """A write no longer proves that the ones before it are there."""
    claim_of = claims.Claim.of
    claims.Claim.of = staticmethod(lambda row: claim_of(row._replace(era=None)))


def remove_derived_keys():
    store.series_of = lambda *_: uuid.uuid4()


def remove_hold():
    for name in ("INSERT", "TAKE", "LINK"):
        assert "held_since IS NULL" in getattr(store, name)
        setattr(store, name, getattr(store, name).replace("held_since IS NULL", "true"))


def remove_waiting_for_disk():
    postgres.TRANSIENT_ERRORS = tuple(code for code in postgres.TRANSIENT_ERRORS if code != "53")


def remove_asking_for_ends():
    """A web process learns of a run's end only from Redis."""
    watch.CHECK_EVERY = 10**6


def remove_old_orders():
    """Store every field, as a release would that took no care of the one before it."""
    RunSpec.dump = lambda order: payloads.dump(
        {name: value for name, value in vars(order).items() if name != "unknown"}
    )
