"""A no stops only a node that asks. Code that has changed may no longer ask, and simply act."""

from consistency.approvals.question import Place
from consistency.checkpoints.shapes import Shape
from consistency.checkpoints.steps import Step
from consistency.graph import Graph
from consistency.shapes.questions import is_sure_to_ask
from consistency.versions.stage import open_stage

# It only asks. The calls are made by a later node, which an unheard no keeps from running.
MIDDLEWARE = "HumanInTheLoopMiddleware.after_model"


async def may_go_unheard(place: Place, step: Step, graph: Graph, shape: Shape) -> bool:
    """Whether the node that asked at `step` might now act without asking, if it were run."""
    if "crossed" not in place and step.shape == shape.id:
        return False
    stage = await open_stage(step, graph, shape)
    route, node = stage.route, {task.id: task.node for task in stage.tasks}.get(place["task_id"])
    was, now = (each.get("nodes", {}).get(node, {}) for each in (route.old, route.new))
    if "crossed" not in place:
        return len(now.get("questions", ())) < len(was.get("questions", ()))
    if not (route.graph and node and now):
        return True
    bound = route.graph.nodes[node].bound
    function = getattr(bound, "func", None) or getattr(bound, "afunc", None)
    return node != MIDDLEWARE and not is_sure_to_ask(function, place["answered"] + 1)
