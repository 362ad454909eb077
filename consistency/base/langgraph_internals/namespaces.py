"""Checkpoint namespaces, which say where a subgraph runs.

"plan:<task id>|search:<task id>" is the subgraph of node `search`, inside that of node `plan`. The
root graph has "". A task's second subgraph has a counter added, as in "plan:<task id>|1". A
subgraph compiled with `checkpointer=True` is stored without task ids, as in "plan|search".
"""

from collections.abc import Collection, Iterable, Mapping, Sequence


def node_names(ns: str) -> list[str]:
    """The nodes around a subgraph, outermost first."""
    return [part.partition(":")[0] for part in ns.split("|") if part and not part.isdigit()]


def node_path(ns: str) -> str:
    """A namespace without its task ids and call counters."""
    return "|".join(node_names(ns))


def without_task_ids(ns: str) -> str:
    return "|".join(part.partition(":")[0] for part in ns.split("|"))


def with_task_ids(ns: str, new_ids: Mapping[str, str]) -> str:
    """Replace each task id. Raises KeyError for one that `new_ids` lacks."""
    parts = [part.partition(":") for part in ns.split("|")]
    return "|".join(name + colon + (old and new_ids[old]) for name, colon, old in parts)


def renamed(ns: str, nodes: Iterable[str], new_ids: Mapping[str, str]) -> str:
    """Replace the node names with `nodes`, outermost first, and the task ids that `new_ids` has."""
    names, parts = iter(nodes), []
    for part in ns.split("|") if ns else ():
        _, colon, task_id = part.partition(":")
        name = part if part.isdigit() else next(names)
        parts.append(name + colon + new_ids.get(task_id, task_id))
    return "|".join(parts)


def parent_among(ns: str, known: Collection[str]) -> str:
    """The nearest known namespace around `ns`. "plan:a|1" is a sibling of "plan:a", not a child."""
    parts = ns.split("|")
    parts = parts[:-2] if parts[-1].isdigit() else parts[:-1]
    while parts and "|".join(parts) not in known:
        parts.pop()
    return "|".join(parts)


def is_live(ns: str, unfinished_tasks: Iterable[str]) -> bool:
    """Whether a subgraph is in one of these tasks' namespaces, or keeps its state between calls."""
    return ":" not in ns or any(f"{ns}|".startswith(f"{each}|") for each in unfinished_tasks)


def task_namespace(ns: str, node: str, task_id: str) -> str:
    """The namespace of the subgraphs and questions of a task that runs in `ns`."""
    return f"{ns}|{node}:{task_id}" if ns else f"{node}:{task_id}"


def calling_task(parts: Sequence[str]) -> str:
    """The id of the task that called a subgraph, from the namespace tuple that streams give."""
    return next(part for part in reversed(parts) if not part.isdigit()).partition(":")[2]


def is_within(inner: str, ns: str) -> bool:
    """Whether `inner`, which may lack task ids, is `ns` or one of its subgraphs."""
    outer = ns if ":" in inner.partition("|")[0] else node_path(ns)
    return f"{inner}|".startswith(f"{outer}|")
