"""Our own options, which sit under the `interlock` key of `langgraph.json`."""

import difflib
import pkgutil
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
# At least 86 seconds, so that clients and statistics have read a run before it is deleted.
Days = Annotated[float, Field(ge=0.001, le=36_500)]


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that helps someone who wrote `name` where one of `valid` belongs."""
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(name.lower(), choices, n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"Choose from: {', '.join(choices)}."


def find_class(name: str) -> type:
    """Import the class called `name`, such as `httpx.TimeoutException` or a built-in one."""
    try:
        found = pkgutil.resolve_name(name if "." in name or ":" in name else f"builtins.{name}")
    except Exception as error:
        raise ValueError(f'cannot find "{name}": {error}. Write it as "module.Class".') from error
    if not isinstance(found, type):
        raise ValueError(f'"{name}" is not a class.')
    return found


class Section(BaseModel):
    """A JSON object that takes no unknown keys and converts no values."""

    model_config = ConfigDict(frozen=True, strict=True)

    @model_validator(mode="before")
    @classmethod
    def refuse_unknown_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected a JSON object.")
        for key in given:
            if key not in cls.model_fields:
                raise ValueError(f'unknown key "{key}". {suggest(key, cls.model_fields)}')
        return given


class Retry(Section):
    """When a failed run is tried again by itself. `attempts` counts the first try too."""

    on: list[str] = Field(default=["ConnectionError", "httpx.TimeoutException"], min_length=1)
    attempts: int = Field(default=3, ge=1)
    backoff: float = Field(default=1.0, ge=0, allow_inf_nan=False)
    max_backoff: Seconds = 300

    @cached_property
    def errors(self) -> tuple[type, ...]:
        """The classes in `on`. They may be the project's own, so load its code first."""
        classes = tuple(find_class(name) for name in self.on)
        for name, found in zip(self.on, classes, strict=True):
            if not issubclass(found, Exception):
                raise ValueError(f'"{name}" is not a kind of Exception.')
        return classes

    def covers(self, error: BaseException) -> bool:
        return isinstance(error, self.errors)

    def delay(self, failures: int) -> float:
        """Seconds to wait once the run has failed `failures` times, counting from 1."""
        doublings = min(failures - 1, 64)  # A float overflows on a larger power.
        return min(self.backoff * 2.0**doublings, self.max_backoff)


class GraphRetention(Section):
    """How long each kind of data is kept. None is for ever."""

    thread_days: Days | None = None
    history_days: Days | None = None
    run_days: Days | None = None
    effect_days: Days | None = None
    migration_days: Days | None = None


class Retention(GraphRetention):
    request_key_days: Days | None = None


class GraphOptions(Section):
    queue: str = Field(default="default", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")
    concurrency: int | None = Field(default=None, ge=1)
    timeout: Seconds = 3600
    retry: Retry | None = None
    ignore_keys: list[str] = []
    secret_fields: list[str] = []
    # A limit set here overrides the same limit in `Options.retention`.
    retention: GraphRetention = GraphRetention()


class Options(Section):
    allowed_types: list[str] = []
    retention: Retention = Retention()
    graphs: dict[str, GraphOptions] = {}
