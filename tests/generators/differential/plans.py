"""Random graphs, as data that a client can send in a run's config and a failure can print.

A plan has a `state` kind, `nodes` by name, the nodes to `start` at, and maybe a `join` and gates
(`before`, `after`). Names are unique across subgraphs. A node has some of these keys:

    asks     how many questions it asks, or "if large" for one while the amount is 500
    sets     what it writes to `amount`: a number, or "answer"
    fails    "always", "once" (its retry policy tries again) or "in outage"
    handler  its error handler, itself a node
    graph    the plan of the subgraph that it is, with `checkpointer`, and `called` from a function
    via, to  how it leads on ("edge", "route", "goto", "send", "goto send" or "parent"), and where
    loop     where it goes back to after its first, second and fourth lap
    defer, sync
"""

STATES = ("typeddict", "pydantic", "dataclass", "delta")
LARGE = 500


def random_plan(random):
    return _graph(random, random.choice(STATES), prefix="", outer=[])


def nodes_in(plan):
    """Every node by name, at any depth."""
    found = dict(plan["nodes"])
    for node in plan["nodes"].values():
        if "graph" in node:
            found |= nodes_in(node["graph"])
    return found


def graphs_in(plan):
    return [plan, *(node["graph"] for node in nodes_in(plan).values() if "graph" in node)]


def gates_in(plan, kind):
    return {name for graph in graphs_in(plan) for name in graph.get(kind, ())}


def can_be_sent_to(node):
    """Two calls at once of a subgraph with `checkpointer=True` would race for its one memory."""
    return "graph" not in node or not any(each["checkpointer"] for each in graphs_in(node["graph"]))


def _graph(random, state, prefix, outer, can_pause=True):
    count = random.randint(1, 3) if prefix else random.randint(2, 5)
    names = [prefix + letter for letter in "abcde"[:count]]
    nodes = {
        name: _node(random, state, name, names[number + 1 :], can_pause)
        for number, name in enumerate(names)
    }
    plan = {"state": state, "nodes": nodes, "start": names[: random.choice((1, 1, 2))]}
    for number, name in enumerate(names[:-1]):
        _lead_on(random, nodes, name, names[number + 1 :])
    last = nodes[names[-1]]
    if outer and "graph" not in last and random.random() < 0.15:
        last |= {"via": "parent", "to": [random.choice(outer)]}
    elif "graph" not in last and random.random() < 0.2:
        last["loop"] = random.choice(names)
    if count >= 3 and random.random() < 0.25:
        *sources, target = sorted(random.sample(names, 3))
        plan["join"] = [sources, target]
    for gate in ("before", "after"):
        if can_pause and random.random() < 0.17:
            plan[gate] = [random.choice(names)]
    return plan


def _node(random, state, name, later, can_pause):
    node = {}
    if random.random() < (0.2, 0.1, 0)[len(name) - 1]:
        checkpointer = random.choice((None, None, True, False))
        inner = _graph(random, state, name, later, can_pause and checkpointer is not False)
        node["graph"] = inner | {"checkpointer": checkpointer, "called": random.random() < 0.3}
    else:
        node |= _body(random, can_pause)
        # Only in the root graph, where two writes that clash cannot race with other nodes.
        if len(name) == 1 and random.random() < 0.2:
            node["sets"] = "answer" if "asks" in node else random.choice((5, LARGE))
        if random.random() < 0.3:
            node["fails"] = random.choice(("always", "once", "in outage", "in outage"))
        if node.get("fails") != "in outage" and random.random() < 0.2:
            node["sync"] = True
    may_fail = "graph" in node or node.get("fails") == "in outage"
    if node.get("fails") == "always" or (may_fail and random.random() < 0.25):
        node["handler"] = _body(random, can_pause)
        if later and random.random() < 0.7:
            node["handler"] |= {"via": "goto", "to": [random.choice(later)]}
    if random.random() < 0.12:
        node["defer"] = True
    return node


def _body(random, can_pause):
    asks = can_pause and random.choice((0, 0, 0, 0, 0, 1, 1, 2, "if large"))
    return {"asks": asks} if asks else {}


def _lead_on(random, nodes, name, later):
    node = nodes[name]
    via = random.choice(("edge", "edge", "edge", "route", "goto", "send", "goto send"))
    targets = [later[0], random.choice(later)]
    if "send" in via and not all(can_be_sent_to(nodes[each]) for each in targets):
        via = "edge"
    if "goto" in via and "graph" in node:
        via = "route"
    node |= {"via": via, "to": targets if "send" in via else sorted(set(targets))}
