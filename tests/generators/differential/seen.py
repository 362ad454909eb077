"""What is compared after each command."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Failed:
    error: str


@dataclass(frozen=True)
class Refused:
    status: int


class Reply(NamedTuple):
    # A run's values, `Failed` or `Refused`. None for an edit that was made.
    result: Any
    questions: list[str] = []


class Step(NamedTuple):
    source: str
    values: dict
    next: list[str]


class Seen(NamedTuple):
    status: str
    values: dict
    next: list[str]
    questions: list[str]
    # Of each unfinished task that is a subgraph: its name, values, next nodes and own subgraphs.
    subgraphs: list
