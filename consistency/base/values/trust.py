"""Which classes may be stored, and which modules may be imported to read them back."""

import functools
import importlib.util
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

FRAMEWORK_PACKAGES = frozenset({"langchain", "langchain_core", "langgraph"})
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}

_folders: set[Path] = set()
_names: set[str] = {
    *FRAMEWORK_PACKAGES,
    "builtins",
    "consistency",
    "http.HTTPMethod",
    "http.HTTPStatus",
    "json.decoder.JSONDecodeError",
    "pydantic.networks",
    "pydantic.root_model",
    "pydantic.types",
    "pydantic_core._pydantic_core.MultiHostUrl",
    "pydantic_core._pydantic_core.Url",
    "re.RegexFlag",
    "urllib.parse",
}


def trust(folders: Iterable[Path] = (), names: Iterable[str] = ()) -> None:
    """Allow more data types, for the whole process. Calls add up.

    A folder allows the classes of every module under it, except installed packages.
    A name is "package", "package.module" or "package.module.Class".
    """
    _folders.update([Path(folder).resolve() for folder in folders])
    _names.update(names)


def is_allowed(cls: type) -> bool:
    if _is_named(f"{cls.__module__}.{cls.__qualname__}"):
        return True
    return in_trusted_folder(getattr(sys.modules.get(cls.__module__), "__file__", None))


def may_import(module: str, qualname: str) -> bool:
    """Whether trusted code holds this class. Decided without running any of the module.

    A node may import a module only when it runs, so another process can meet a class that it
    has not loaded yet.
    """
    parts = module.split(".")
    if "__main__" in parts or not all(parts):
        return False
    return _is_named(f"{module}.{qualname}") or in_trusted_folder(_file_of(parts))


def is_framework(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in FRAMEWORK_PACKAGES


def _is_named(dotted: str) -> bool:
    parts = dotted.split(".")
    return any(".".join(parts[:end]) in _names for end in range(1, len(parts) + 1))


def in_trusted_folder(file: str | None) -> bool:
    return file is not None and _is_in_one_of(file, frozenset(_folders))


@functools.lru_cache(4096)
def _is_in_one_of(file: str, folders: frozenset[Path]) -> bool:
    if not Path(file).is_file():
        return False
    path = Path(file).resolve()
    return any(
        path.is_relative_to(folder) and _INSTALL_FOLDERS.isdisjoint(path.relative_to(folder).parts)
        for folder in folders
    )


def _file_of(parts: list[str]) -> str | None:
    # find_spec imports the parents of a dotted name, so the levels are searched one by one.
    try:
        spec = importlib.util.find_spec(parts[0])
    except ValueError:
        return None
    folders = list(spec.submodule_search_locations or ()) if spec else []
    for part in parts[1:]:
        spec = PathFinder.find_spec(part, folders)
        folders = [str(Path(folder, part)) for folder in folders]
    return spec.origin if spec else None
