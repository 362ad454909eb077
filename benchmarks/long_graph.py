"""A graph that takes as many steps as it is asked to."""

from typing import TypedDict

from langgraph.graph import END, START, StateGraph


class Countdown(TypedDict):
    left: int
    # Written only by the input, so finding its writer takes the whole history.
    label: str


async def step(state):
    return {"left": state["left"] - 1}


builder = StateGraph(Countdown).add_node(step).add_edge(START, "step")
long = builder.add_conditional_edges("step", lambda s: "step" if s["left"] else END).compile()
