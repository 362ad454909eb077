"""How a state field merges its writes, and where it is declared."""

import ast
import contextlib
import copy
import sys
from collections.abc import Iterable
from typing import Any

from langchain_core.messages import HumanMessage
from langgraph.channels import BaseChannel

from consistency.base.langgraph_internals.names import MISSING
from consistency.base.values.trust import in_trusted_folder
from consistency.schemas.annotations import name_of
from consistency.schemas.source import tree_of
from portal.review.report import Place

Channel = BaseChannel[Any, Any, Any]


def merge_rule(channel: Channel) -> str:
    if reducer := getattr(channel, "operator", None) or getattr(channel, "reducer", None):
        return name_of(reducer).replace("_operator.", "operator.")
    kind = type(channel).__name__
    return "last value" if kind == "LastValue" else kind


def takes_one_write(channel: Channel) -> bool:
    return type(channel).__name__ == "LastValue" or getattr(channel, "guard", False)


def accumulates(channel: Channel) -> bool:
    """Whether writing the field's own value back changes it. Found by trying the reducer."""
    changed = []
    for sample in (["a"], [{"id": "a"}], [HumanMessage("a", id="a")], "a", 1):
        with contextlib.suppress(Exception):  # The reducer is for another type.
            trial = channel.from_checkpoint(MISSING)
            trial.update([sample])
            before = copy.deepcopy(trial.get())
            trial.update([copy.deepcopy(before)])
            changed.append(trial.get() != before)
    return bool(changed) and all(changed)


def declared_at(name: str, schemas: Iterable[Any]) -> Place | None:
    for schema in schemas:
        for kind in getattr(schema, "__mro__", ()):
            file = getattr(sys.modules.get(kind.__module__), "__file__", None)
            if not file or not in_trusted_folder(file):
                continue
            # A TypedDict forgets its bases, so the file's other classes are the next best guess.
            classes = [each for each in ast.walk(tree_of(file)) if isinstance(each, ast.ClassDef)]
            for each in sorted(classes, key=lambda each: each.name != kind.__name__):
                for line in each.body:
                    if isinstance(line, ast.AnnAssign) and getattr(line.target, "id", "") == name:
                        return Place(file, line.lineno)
    return None
