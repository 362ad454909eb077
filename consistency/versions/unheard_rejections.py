"""A rejection stops a node only when the node asks. Changed code may act without asking."""

from consistency.base.graph import Graph
from consistency.base.langgraph_internals.compiled_graphs import function_of
from consistency.records.graph_schemas import GraphSchema
from consistency.records.question import Place
from consistency.schemas.questions import is_sure_to_ask
from consistency.storage.encoding.steps import Step
from consistency.versions.decoded_step import decode_stored_step

# This node only asks. A later node makes the tool calls, and an unheard rejection stops that one.
MIDDLEWARE = "HumanInTheLoopMiddleware.after_model"


async def may_go_unheard(place: Place, step: Step, graph: Graph, schema: GraphSchema) -> bool:
    """Whether the node that asked at `step` might now act without asking, if it were run."""
    if "crossed" not in place and step.shape == schema.id:
        return False
    decoded = await decode_stored_step(step, graph, schema)
    route = decoded.route
    node = {task.id: task.node for task in decoded.tasks}.get(place["task_id"])
    was, now = (each.get("nodes", {}).get(node, {}) for each in (route.old, route.new))
    if "crossed" not in place:
        return len(now.get("questions", ())) < len(was.get("questions", ()))
    if not (route.graph and node and now):
        return True
    function = function_of(route.graph.nodes[node])
    return node != MIDDLEWARE and not is_sure_to_ask(function, place["answered"] + 1)
