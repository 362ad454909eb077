"""Whether an action's quarantined thread would take a decision now."""

from consistency.approvals.actions import OpenAction
from consistency.base.connections.loops import run_sync
from consistency.schemas.errors import StateMismatch
from consistency.versions.stored import load_threads
from consistency.versions.sweep import try_thread
from portal.deployment import deployments


def fits_again(action: OpenAction | None) -> bool:
    """Fixed code lifts a quarantine only at the next run, and an approval can start that run."""
    return bool(action and action.is_quarantined and run_sync(_fits(action)))


async def _fits(action: OpenAction) -> bool:
    deployment, found = deployments().get(action.graph_id), await load_threads([action.thread_id])
    if deployment is None or not found:
        return False
    return not isinstance((await try_thread(deployment, found[0])).result, StateMismatch)
