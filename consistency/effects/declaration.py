"""What an author declares about an effect, and how a call's arguments identify it."""

import contextlib
import dataclasses
import difflib
import functools
import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.tools import InjectedToolArg, InjectedToolCallId
from langgraph.prebuilt import ToolRuntime
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from pydantic import BaseModel

from consistency.base.values.codec import encode
from consistency.base.values.errors import UnstorableValue
from consistency.effects.errors import EffectError
from consistency.effects.records import EffectKind
from consistency.effects.results import ResultType

# Arguments that the framework injects. They do not identify an effect.
INJECTED_TYPES = (Runtime, ToolRuntime, BaseStore, BaseCallbackManager, BaseRunManager)


@dataclass(frozen=True, kw_only=True)
class Declaration:
    kind: EffectKind
    function: Callable[..., Any]
    name: str | None = None
    key_fields: tuple[str, ...] | None = None
    scope: str = "thread"
    ttl: float | None = None
    on_unknown: str | Callable[..., Any] = "ask"
    harmless: tuple[type[Exception], ...] = ()
    provider_memory: float = 0
    approval: str | None = None
    # Arguments that a tool's schema hides from the model.
    injected: Collection[str] = ()

    def __post_init__(self) -> None:
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            raise TypeError(f"{self.label} is a generator, so it has no single result to record.")
        if self.approval and self.kind is EffectKind.NODE and self.key_fields is None:
            raise TypeError(
                f"{self.label}: approval needs key_fields, to compare with what was approved."
            )
        parameters = self.signature.parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if self.kind is EffectKind.CALL and not takes_any:
            for field in self.key_fields or ():
                if field not in parameters:
                    raise TypeError(self._missing(field, parameters))

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @property
    def label(self) -> str:
        """The name that operators see."""
        return self.name or getattr(self._plain_function, "__name__", type(self.function).__name__)

    def identity(self, node_path: str) -> str:
        """Calls with the same identity and key fields are one effect."""
        if self.name:
            return self.name
        function = self._plain_function
        path = f"{function.__module__}:{getattr(function, '__qualname__', self.label)}"
        # Closures, partials, methods and objects share their code, so add the node's path.
        is_unique = inspect.isfunction(self.function) and "<" not in path
        return path if is_unique or self.kind is EffectKind.CALL else f"{path}@{node_path}"

    def values_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The key fields or, if there are none, the node's state or the call's arguments."""
        values = self._arguments(args, kwargs)
        if self.key_fields is None:
            return values if self.kind is EffectKind.CALL else self.storable_arguments(args, kwargs)
        # A key field may name an injected argument.
        values = self._bind(args, kwargs) if self.kind is EffectKind.CALL else values
        return self.key_in(values)

    def key_in(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if missing := [field for field in self.key_fields or () if field not in values]:
            raise EffectError(self._missing(missing[0], values))
        key = {field: values[field] for field in self.key_fields or ()}
        if all(value is None for value in key.values()):
            # These are a model's unset fields. Every such call would get the first call's result.
            raise EffectError(f"{self.label}: every key field is None: {', '.join(key)}.")
        return key

    def storable_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        values = self._arguments(args, kwargs)
        return {name: value for name, value in values.items() if _is_storable(value)}

    def tool_call_id(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """The id of the tool call, if the tool has it injected to build its own message."""
        for name, value in self._bind(args, kwargs).items():
            if isinstance(value, ToolRuntime):
                return value.tool_call_id
            if self._is_marked(name, InjectedToolCallId):
                return str(value)
        return None

    @functools.cached_property
    def result_type(self) -> ResultType:
        return ResultType(self.kind, self._hints.get("return", Any))

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        values = self._bind(args, kwargs)
        if self.kind is EffectKind.CALL:
            return {name: v for name, v in values.items() if not self._is_injected(name, v)}
        return _fields_of(next(v for name, v in values.items() if name != "self"))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            is_rest = self.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            values |= value if is_rest else {name: value}
        return values

    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        with contextlib.suppress(NameError, TypeError):
            return typing.get_type_hints(self._plain_function, include_extras=True)
        return {}

    @property
    def _plain_function(self) -> Any:
        return self.function.func if isinstance(self.function, functools.partial) else self.function

    def _missing(self, field: str, known: Collection[str]) -> str:
        nearest = difflib.get_close_matches(field, [str(name) for name in known], n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        source = "its arguments" if self.kind is EffectKind.CALL else "the state"
        return f"{self.label}: the key field {field!r} is not in {source}.{hint}"

    def _is_injected(self, name: str, value: Any) -> bool:
        return (
            name in ("self", "cls", *self.injected)
            or isinstance(value, INJECTED_TYPES)
            or (isinstance(value, dict) and "configurable" in value and "callbacks" in value)
            or self._is_marked(name, InjectedToolArg)
        )

    def _is_marked(self, name: str, mark: type) -> bool:
        marks = getattr(self._hints.get(name), "__metadata__", ())
        return any(issubclass(m if isinstance(m, type) else type(m), mark) for m in marks)


def _fields_of(state: Any) -> dict[str, Any]:
    if isinstance(state, Mapping):
        return {str(name): value for name, value in state.items()}
    if isinstance(state, BaseModel):
        return dict(state)
    if dataclasses.is_dataclass(state):
        return {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    return {"input": state}


def _is_storable(value: Any) -> bool:
    try:
        encode(value)
    except UnstorableValue:
        return False
    return True
