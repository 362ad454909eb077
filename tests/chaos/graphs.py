"""What the web and worker processes load: each workload's graph, under the workload's name."""

import os
from types import SimpleNamespace

from consistency.checkpoints import commit
from consistency.effects import store
from consistency.locks import fence
from portal.worker.runner import Runner
from tests.chaos.workloads import workloads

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


if os.environ.get("CHAOS_WITHOUT_FENCE"):
    remove_fence()

globals().update({name: workload.build() for name, workload in workloads().items()})
