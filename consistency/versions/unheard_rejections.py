"""A no stops only a node that asks. Code that has changed may no longer ask, and simply act."""

from consistency.base.graph import Graph
from consistency.records.graph_schemas import GraphSchema
from consistency.records.question import Place
from consistency.schemas.questions import is_sure_to_ask
from consistency.storage.encoding.steps import Step
from consistency.versions.decoded_step import decode_stored_step

# It only asks. The calls are made by a later node, which an unheard no keeps from running.
MIDDLEWARE = "HumanInTheLoopMiddleware.after_model"


async def may_go_unheard(place: Place, step: Step, graph: Graph, schema: GraphSchema) -> bool:
    """Whether the node that asked at `step` might now act without asking, if it were run."""
    if "crossed" not in place and step.shape == schema.id:
        return False
    stage = await decode_stored_step(step, graph, schema)
    route, node = stage.route, {task.id: task.node for task in stage.tasks}.get(place["task_id"])
    was, now = (each.get("nodes", {}).get(node, {}) for each in (route.old, route.new))
    if "crossed" not in place:
        return len(now.get("questions", ())) < len(was.get("questions", ()))
    if not (route.graph and node and now):
        return True
    bound = route.graph.nodes[node].bound
    function = getattr(bound, "func", None) or getattr(bound, "afunc", None)
    return node != MIDDLEWARE and not is_sure_to_ask(function, place["answered"] + 1)
