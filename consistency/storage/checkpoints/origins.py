"""Finding the nodes that ran before a checkpoint, which identify an `interrupt_after` gate."""

from consistency.storage.checkpoints import queries
from consistency.storage.encoding.steps import Step

# Lists those nodes in a checkpoint whose parent cannot tell: a fork point, or after a prune.
RAN_BEFORE = "ran_before"


async def nodes_before(step: Step) -> list[str]:
    if RAN_BEFORE in step.record.progress:
        return list(step.record.progress[RAN_BEFORE])
    if step.record.metadata.get("source") != "loop":
        return []
    parents = await queries.lineage(step.thread, step.ns, step.parent_id)
    return sorted({write.node for parent in parents for write in parent.writes} - {"", "__start__"})
