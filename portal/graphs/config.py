"""Reads and checks a `langgraph.json`, without running any of the project's code."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from langgraph.store.base import TTLConfig
from pydantic import Field, ValidationError, field_validator, model_validator

from portal.graphs.options import Options, Section, suggest
from portal.store.items import LONGEST_TTL, NO_INDEX

logger = logging.getLogger(__name__)

# These only say how to build an image.
BUILD_KEYS = {
    "$schema",
    "_INTERNAL_docker_tag",
    "api_version",
    "base_image",
    "dockerfile_lines",
    "image_distro",
    "keep_pkg_tools",
    "node_version",
    "pip_config_file",
    "pip_installer",
    "python_version",
}
# We implement none of these, and their author may be relying on them for safety.
PROTECTIVE_KEYS = {"auth", "checkpointer", "encryption", "http", "webhooks"}
# Not implemented either, but ignoring these only loses a feature, so they cause a warning.
FEATURES = ("ui", "ui_config")


class ConfigError(Exception):
    """The project cannot be loaded. The message is complete, and meant for its author."""


class GraphEntry(Section):
    path: str
    description: str | None = None

    @field_validator("path")
    @classmethod
    def check_path(cls, path: str) -> str:
        source, _, attribute = path.rpartition(":")
        if source.endswith((".ts", ".mts", ".cts", ".js", ".mjs", ".cjs")):
            raise ValueError(f'"{path}" is JavaScript, and Interlock runs only Python graphs.')
        if not source or not all(part.isidentifier() for part in attribute.split(".")):
            raise ValueError(f'"{path}" should look like "./file.py:name" or "module:name".')
        return path.replace("\\", "/")

    @property
    def source(self) -> str:
        return self.path.rpartition(":")[0]

    @property
    def attribute(self) -> str:
        return self.path.rpartition(":")[2]

    @property
    def is_file(self) -> bool:
        return self.source.endswith(".py") or "/" in self.source


class UvSource(Section):
    """The uv project to deploy, which stands in for `dependencies`."""

    kind: str
    root: str = "."
    package: str | None = None


class StoreTtl(Section):
    """When store items expire. Times are in minutes."""

    default_ttl: float | None = Field(default=None, gt=0, le=LONGEST_TTL)
    refresh_on_read: bool = True
    # These two have no effect: an expired item is always hidden at once, and deleted in seconds.
    omit_expired: bool = True
    sweep_interval_minutes: float | None = None


class Store(Section):
    ttl: StoreTtl | None = None
    index: Any = None

    @field_validator("index")
    @classmethod
    def refuse_index(cls, index: Any) -> None:
        if index:
            raise ValueError(f"{NO_INDEX} Remove the key to run without it.")


class Config(Section):
    graphs: dict[str, GraphEntry] = Field(min_length=1)
    dependencies: list[str] = []
    source: UvSource | None = None
    env: str | dict[str, str] | None = None
    store: Store | None = None
    interlock: Options = Options()

    @property
    def store_ttl(self) -> TTLConfig:
        ttl = (self.store and self.store.ttl) or StoreTtl()
        return {"default_ttl": ttl.default_ttl, "refresh_on_read": ttl.refresh_on_read}

    @field_validator("graphs", mode="before")
    @classmethod
    def expand_plain_paths(cls, graphs: Any) -> Any:
        if not isinstance(graphs, dict):
            return graphs
        if not all(name.strip() and name.isprintable() for name in graphs):
            raise ValueError("a graph's name must be printable and not empty.")
        return {
            name: {"path": entry} if isinstance(entry, str) else entry
            for name, entry in graphs.items()
        }

    @field_validator("env", mode="before")
    @classmethod
    def check_env(cls, env: Any) -> Any:
        if isinstance(env, dict):
            for name, value in env.items():
                if not isinstance(value, str):
                    raise ValueError(f'the value of "{name}" must be a string, in quotes.')
        elif env and not isinstance(env, str):
            raise ValueError("expected a file's path, or an object of names and values.")
        return env or None

    @model_validator(mode="after")
    def check_options_name_graphs(self) -> Self:
        for name in self.interlock.graphs:
            if name not in self.graphs:
                raise ValueError(
                    f'interlock.graphs: there is no graph "{name}". {suggest(name, self.graphs)}'
                )
        return self


def read_config(path: Path) -> Config:
    try:
        given = json.loads(path.read_bytes(), object_pairs_hook=_refuse_duplicates)
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise ConfigError(f"is not valid JSON: {error}.") from error
    if not isinstance(given, dict):
        raise ConfigError('expected a JSON object with a "graphs" key.')

    valid = {*Config.model_fields, *BUILD_KEYS, *PROTECTIVE_KEYS, *FEATURES}
    for key, value in given.items():
        if key not in valid:
            raise ConfigError(f'unknown key "{key}". {suggest(key, valid)}')
        if key not in Config.model_fields and key not in BUILD_KEYS:
            _check_unimplemented(path, key, value)
    try:
        return Config.model_validate({k: v for k, v in given.items() if k in Config.model_fields})
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{place}: {cause}" if place else cause) from error


def _refuse_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ConfigError(f'the key "{key}" appears twice.')
        found[key] = value
    return found


def _check_unimplemented(path: Path, key: str, value: Any) -> None:
    for setting in _switched_on(key, value):
        if setting not in FEATURES:
            raise ConfigError(
                f"{setting}: Interlock does not implement this, and will not start without a "
                "protection that you may rely on. Remove the key to run without it."
            )
        logger.warning("%s: %s is not implemented, and has no effect.", path, setting)


def _switched_on(key: str, value: Any) -> Iterator[str]:
    """The dotted names of the settings under `key` that are not off, empty or the default."""
    if value is None or value is False or value in ([], {}):
        return
    if isinstance(value, dict) and key not in FEATURES:
        for name, inner in value.items():
            yield from _switched_on(f"{key}.{name}", inner)
    elif (key, value) != ("checkpointer.backend", "default"):
        yield key
