"""Gives each of a project's files one module name.

Stored state names classes by module, so a name depends only on a file's place within the
project. A file gets the name by which its author would import it, such as `agent.state`. If there
is no such name, or another module has it too, the file is named by its path under `_project`.
"""

import os
import site
import sys
import tomllib
from collections.abc import Iterable, Iterator
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

PROJECT = "_project"
RESERVED = {*sys.stdlib_module_names, "portal", "consistency"}


def is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def is_distribution(folder: Path) -> bool:
    return (folder / "pyproject.toml").is_file() or (folder / "setup.py").is_file()


class Layout:
    """The folders of one project, and which file each top-level import means.

    A module is identified by its `place`: a `.py` file, or a package's folder.
    """

    def __init__(self, folder: Path, dependencies: list[Path], graph_files: list[Path]) -> None:
        listed = [folder, *dependencies]
        self.home = min((each for each in listed if folder.is_relative_to(each)), key=_depth)
        listed += [
            file.parent
            for file in graph_files
            if not any(file.is_relative_to(each) for each in listed)
        ]
        sources = [each / "src" for each in listed if (each / "src").is_dir()]
        beside_graphs = [file.parent for file in graph_files if not is_package(file.parent)]
        #: Folders whose contents can be imported by their bare names.
        self.folders = _unique([*listed, *sources, *beside_graphs])
        #: The folders that module names start from: `root/a/b.py` is `a.b`.
        self.roots = [
            each
            for each in self.folders
            if not is_package(each) and (each in sources or self._stands_alone(each))
        ]
        #: Packages whose parent is not among those folders: the project, or a package outside it.
        self.packages = _unique(
            self._top_package(each)
            for each in listed
            if is_package(each) and self._stands_alone(each)
        )

        #: What each top-level name could mean. Names of installed modules are left out.
        self.names: dict[str, list[Path]] = {}
        #: The project's modules that an installed or standard module hides.
        self.hidden: list[Path] = []
        #: Folders that share an installed package's name, and supply the modules that it lacks.
        self.shadowed: dict[str, Path] = {}
        own = {name for each in listed for name in _installed_from(each)}
        for place in _unique([*_modules_in(self.folders), *self.packages]):
            name = _module_name(place)
            if place == self.home and (name in self.names or _is_installed(name)):
                continue  # The checkout folder's own name must not hide another module.
            if name not in RESERVED and (name in own or not _is_installed(name)):
                self.names.setdefault(name, []).append(place)
                continue
            if place.is_dir() and name not in RESERVED:
                self.shadowed.setdefault(name, place)
            if place.is_file() or is_package(place):
                self.hidden.append(place)

    def candidates(self, name: str) -> list[Path]:
        """What `import name` could mean. As in Python, modules win over plain folders."""
        places = self.names.get(name, [])
        code = [place for place in places if place.is_file() or is_package(place)]
        rooted = [place for place in code if place.parent in self.roots]
        return rooted or code or [place for place in places if not is_distribution(place)]

    def holds(self, place: Path) -> bool:
        return any(place.is_relative_to(each) for each in [*self.folders, *self.packages])

    def lineage(self, place: Path) -> dict[str, Path]:
        """The names and places of a module's packages, outermost first, and then its own."""
        chain = [*reversed(place.parents), place]
        for start, top in reversed(list(enumerate(chain))):
            if top.parent in self.roots or (top in self.packages and top != self.home):
                candidates = self.candidates(_module_name(top))
                shared_folder = top in candidates and top.is_dir() and not is_package(top)
                if candidates == [top] or shared_folder:
                    return _named(_module_name(top), chain[start:])
        return self.lineage_by_path(place)

    def lineage_by_path(self, place: Path) -> dict[str, Path]:
        base = Path(os.path.commonpath([self.home, place]))
        name = PROJECT + "_up" * (_depth(self.home) - _depth(base))
        return _named(name, [*reversed(place.parents), place][_depth(base) - 1 :])

    def _stands_alone(self, folder: Path) -> bool:
        inside = self.home in folder.parents
        return not inside or (is_distribution(folder) and not is_package(folder))

    def _top_package(self, folder: Path) -> Path:
        while folder != self.home and folder.name and is_package(folder.parent):
            folder = folder.parent
        return folder


def _named(top: str, chain: list[Path]) -> dict[str, Path]:
    words = [top, *map(_module_name, chain[1:])]
    return {".".join(words[: index + 1]): place for index, place in enumerate(chain)}


def _module_name(place: Path) -> str:
    return place.name.removesuffix(".py").replace(".", "_")


def _depth(path: Path) -> int:
    return len(path.parts)


def _unique(paths: Iterable[Path]) -> list[Path]:
    return list(dict.fromkeys(paths))


def _modules_in(folders: list[Path]) -> Iterator[Path]:
    for folder in folders:
        for place in sorted(folder.iterdir()):
            visible = not place.name.startswith((".", "__")) and os.access(place, os.R_OK)
            if visible and (place.suffix == ".py" or place.is_dir()):
                yield place


def _is_installed(name: str) -> bool:
    # Not sys.path, which differs with the folder and the command that a process starts from.
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return PathFinder.find_spec(name, [each for each in folders if each in sys.path]) is not None


def _installed_from(folder: Path) -> set[str]:
    """The top-level names that `pip install folder` made. Those copies never hide their source."""
    try:
        project = tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8-sig"))
        files = metadata.files(project["project"]["name"])
    except (OSError, ValueError, KeyError, metadata.PackageNotFoundError):
        return set()
    return {file.parts[0].removesuffix(".py") for file in files or []}
