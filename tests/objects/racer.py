"""Adds to a shared thread from a process of its own, with no Django settings."""

import json
import operator
import sys
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph

from consistency import ObjectStoreSaver, ParentSuperseded

THREAD = {"configurable": {"thread_id": "t"}}


class State(TypedDict, total=False):
    name: str
    names: Annotated[list, operator.add]


def roll_call(saver, node=lambda state: {"names": [state["name"]]}):
    builder = StateGraph(State).add_node("note", node).add_edge(START, "note")
    return builder.compile(checkpointer=saver)


if __name__ == "__main__":
    url, options, me, turns = json.loads(sys.argv[1])
    graph, conflicts = roll_call(ObjectStoreSaver(url, **options)), 0
    print("ready", flush=True)
    sys.stdin.readline()
    for turn in range(turns):
        while True:
            try:
                graph.invoke({"name": f"{me}.{turn}"}, THREAD, durability="exit")
                break
            except ParentSuperseded:
                conflicts += 1
    print(conflicts)
