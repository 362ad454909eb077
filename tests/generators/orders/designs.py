"""The ways in which a graph can ask for approval and then pay."""

import itertools
from typing import NamedTuple


class Design(NamedTuple):
    # What pays: a "call", a "node", or a "tool" under `HumanInTheLoopMiddleware`.
    effect: str
    is_keyed: bool
    # What ties it to the approval: its "name", nothing ("loose"), `approval=` ("guard"), or that
    # and a policy of two people ("pair").
    tie: str
    # What is in a subgraph: nothing ("flat"), the "payment", or the whole "desk" with its question.
    nesting: str

    @property
    def name(self):
        return "_".join([self.effect, "keyed" if self.is_keyed else "plain", *self[2:]])

    @property
    def is_governed(self):
        return self.tie in ("guard", "pair")

    @property
    def is_agent(self):
        return self.effect == "tool"


def _is_possible(design):
    if design.is_agent:
        return design.tie in ("name", "guard") and design.nesting == "flat"
    return design.is_keyed or design.effect == "call" or not design.is_governed


_ALL = itertools.product(
    ("call", "node", "tool"),
    (False, True),
    ("name", "loose", "guard", "pair"),
    ("flat", "payment", "desk"),
)
DESIGNS = list(filter(_is_possible, itertools.starmap(Design, _ALL)))
