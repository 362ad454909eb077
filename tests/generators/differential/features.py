"""What a command really exercised, judged by the nodes that ran and by the reply."""

from tests.generators.differential.plans import STATES, nodes_in
from tests.generators.differential.seen import Failed, Refused

FEATURES = {
    *(f"{state} state" for state in STATES),
    *(f"via {via}" for via in ("edge", "route", "goto", "send", "goto send", "parent")),
    *(f"subgraph with checkpointer={kind}" for kind in (None, True, False)),
    *("called subgraph", "nested subgraph", "join", "loop", "deferred node", "sync node"),
    *("error handler", "retry policy", "failed node", "clashing writes", "retried run"),
    *("question", "second question", "parallel questions", "question in subgraph"),
    *("question in error handler", "question in goto target", "answer", "bare answer"),
    *("gate before", "gate after", "gate in subgraph"),
    *("client goto", "client send", "command update", "edit", "edit as node", "edit in subgraph"),
    *("fork", "fork with edit", "fork with input", "bad input", "refusal", "repair"),
}


def features_of(plan, command, forks, reply, ran, seen):
    if isinstance(reply.result, Refused):
        return {"refusal"}
    names = {entry.split()[0] for entry in ran}
    found = _of_nodes(plan, names, seen) | _of_pause(plan, command, names, reply, seen)
    if isinstance(reply.result, Failed):
        found |= {
            "failed node": reply.result.error == "Outage",
            "clashing writes": reply.result.error == "InvalidUpdateError" and names,
            "bad input": command.input is not None and not names,
        }
    else:
        found |= _of_command(command, forks, names)
    return {feature for feature, has_happened in found.items() if has_happened}


def _of_nodes(plan, names, seen):
    nodes = nodes_in(plan)
    ran = [nodes[name] for name in names if name in nodes]
    # Only a node that has finished has led anywhere.
    finished = [nodes[name] for name in names if name in nodes and name in str(seen.values["log"])]
    around = [nodes[name[:-1]]["graph"] for name in names if name in nodes and len(name) > 1]
    sources, target = plan.get("join", ((), None))
    return {
        f"{plan['state']} state": names,
        **{f"via {node['via']}": True for node in finished if "via" in node},
        **{f"subgraph with checkpointer={graph['checkpointer']}": True for graph in around},
        "called subgraph": any(graph["called"] for graph in around),
        "nested subgraph": any(len(name) == 3 for name in names & nodes.keys()),
        "join": {*sources, target} <= names,
        "loop": names and any(laps > 1 for laps in seen.values["laps"].values()),
        "deferred node": any(node.get("defer") for node in ran),
        "sync node": any(node.get("sync") for node in ran),
        "retry policy": any(node.get("fails") == "once" for node in finished),
        "error handler": any(name.endswith("!") for name in names),
    }


def _of_pause(plan, command, names, reply, seen):
    askers = {question.split()[0] for question in reply.questions}
    is_at_gate = seen.status == "interrupted" and not seen.questions and command.edit is None
    is_inside = any(values for _, values, _, _ in seen.subgraphs)
    return {
        "question": askers,
        "second question": any(" asks 2 " in question for question in reply.questions),
        "parallel questions": len(reply.questions) > 1,
        "question in subgraph": any(len(name.rstrip("!")) > 1 for name in askers),
        "question in error handler": any(name.endswith("!") for name in askers),
        "question in goto target": askers & command.targets,
        "gate before": is_at_gate and {*seen.next} & {*plan.get("before", ())},
        "gate after": is_at_gate and names & {*plan.get("after", ())},
        "gate in subgraph": is_at_gate and is_inside,
    }


def _of_command(command, forks, names):
    went_to = command.goto[0] if command.targets & names else None
    return {
        "answer": command.answers,
        "bare answer": command.is_bare,
        "retried run": command.is_retry,
        "client goto": isinstance(went_to, str),
        "client send": isinstance(went_to, dict),
        "command update": command.update,
        "edit": command.edit and not command.as_node,
        "edit as node": command.as_node,
        "edit in subgraph": command.inside,
        "fork": forks and command.resumes and names,
        "fork with edit": forks and command.edit,
        "fork with input": forks and command.input is not None,
    }
