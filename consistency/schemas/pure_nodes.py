"""The `@pure_node` decorator."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def pure_node(node: F) -> F:
    """Declare that a node only computes from its state, so that it is safe to run again.

    No checkpoints are stored between consecutive steps of such nodes.
    """
    if not inspect.isroutine(node) or hasattr(node, "declaration"):
        raise TypeError("pure_node takes a function that is neither an effect nor a model call.")

    @functools.wraps(node)
    def blocking(*args: Any, **kwargs: Any) -> Any:
        return node(*args, **kwargs)

    @functools.wraps(node)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await node(*args, **kwargs)

    wrapper: Any = awaited if inspect.iscoroutinefunction(node) else blocking
    wrapper.is_pure = True
    return cast(F, wrapper)


def is_pure(function: Any) -> bool:
    return getattr(function, "is_pure", False) and not hasattr(function, "declaration")
