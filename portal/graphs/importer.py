"""Imports a project's files, each one once, however an import spells it.

`state`, `agent.state`, `src.agent.state` and `.state` may all mean one file. Left to itself,
Python would run that file once for each spelling, and make as many copies of its classes.
"""

import importlib
import logging
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

from portal.graphs.layout import PROJECT, Layout, is_package

logger = logging.getLogger(__name__)


class Importer(MetaPathFinder):
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.added_paths: list[str] = []
        #: The path of each module that already has a name. This also finds files like `a.b.py`.
        self.places: dict[str, Path] = {PROJECT: layout.home}

    def install(self) -> None:
        """Make this the process's project, in place of any that was loaded before."""
        for earlier in [each for each in sys.meta_path if isinstance(each, Importer)]:
            sys.meta_path.remove(earlier)
            sys.path[:] = [entry for entry in sys.path if entry not in earlier.added_paths]
        self._unload_name_clashes()
        # At the end of `sys.path`, so that a `queue.py` cannot replace the standard module.
        self.added_paths = [str(each) for each in self.layout.folders if str(each) not in sys.path]
        sys.path.extend(self.added_paths)
        sys.meta_path.insert(0, self)
        importlib.invalidate_caches()
        for place in self.layout.hidden:
            logger.warning(
                "%s has the name of an installed or standard module, which `import %s` gives. "
                "To import yours, rename it or use a relative import.",
                place,
                place.stem,
            )

    def import_file(self, file: Path) -> ModuleType:
        return importlib.import_module(self._name(_place_of(file)))

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top not in self.layout.names and top not in self.places:
            return self._shadowed_spec(name, path)
        places = self._search(name, path)
        if not places:
            return None
        if places[0].is_dir() and not is_package(places[0]):
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(place) for place in places]
            return spec
        if len(places) > 1:
            raise ImportError(
                f'"{name}" could be {" or ".join(map(str, places))}. '
                "Rename one, or use a relative import."
            )
        canonical_name = self._name(places[0])
        if canonical_name != name:
            return ModuleSpec(name, Alias(canonical_name))
        return self._source_spec(name, places[0])

    def _shadowed_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """With openai-agents installed, `agents.billing` can still mean the project's own file."""
        top, *rest = name.split(".")
        if not rest or top not in self.layout.shadowed or PathFinder.find_spec(name, path):
            return None
        place = self.layout.shadowed[top].joinpath(*rest)
        for each in (place.with_suffix(".py"), place):
            if each.exists():
                return ModuleSpec(name, Alias(self._name(each)))
        return None

    def _search(self, name: str, path: Sequence[str] | None) -> list[Path]:
        if path is None and name in self.layout.names:
            return self._with_code(name)
        if name in self.places:
            return [self.places[name]]
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and spec.origin.endswith(".py"):
            place = _place_of(Path(spec.origin))
            return [place] if self.layout.holds(place) else []
        return []

    def _with_code(self, name: str) -> list[Path]:
        """The paths for `name` that hold code. A data folder must not hide a module of its name."""
        return [
            place
            for place in self.layout.candidates(name)
            if place.is_file() or any(place.glob("*.py")) or any(place.glob("*/*.py"))
        ]

    def _name(self, place: Path) -> str:
        lineage = self.layout.lineage(place)
        self.places.update(lineage)
        return next(reversed(lineage))

    def _source_spec(self, name: str, place: Path) -> ModuleSpec | None:
        if place.is_dir():
            return spec_from_file_location(name, place / "__init__.py")
        if "." in name:
            return spec_from_file_location(name, place)
        siblings = self.layout.lineage_by_path(place.parent)
        self.places.update(siblings)
        return TopLevelSpec(name, place, package=next(reversed(siblings)))

    def _unload_name_clashes(self) -> None:
        """Unload other modules that have this project's names, such as the bundled `agents`."""
        foreign = set()
        for name in {PROJECT, *self.layout.names} & set(sys.modules):
            module, places = sys.modules[name], self._search(name, None)
            found = getattr(module, "__path__", None) or [getattr(module, "__file__", "")]
            if places and set(map(str, places)).isdisjoint(found):
                foreign.add(name)
        for name in list(sys.modules):
            if name.partition(".")[0] in foreign:
                del sys.modules[name]


class Alias(Loader):
    """Loads nothing new: returns the module that the same file has under its canonical name."""

    def __init__(self, canonical_name: str) -> None:
        self.canonical_name = canonical_name

    def create_module(self, spec: ModuleSpec) -> None:
        # Imported before Python registers a blank module, which a circular import would get.
        importlib.import_module(self.canonical_name)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = sys.modules[self.canonical_name]


class TopLevelSpec(ModuleSpec):
    """A top-level file that can still import its neighbours relatively."""

    def __init__(self, name: str, file: Path, *, package: str) -> None:
        super().__init__(name, SourceFileLoader(name, str(file)), origin=str(file))
        self.has_location = True
        self.package = package

    @property
    def parent(self) -> str:
        return self.package


def _place_of(file: Path) -> Path:
    return file.parent if file.name == "__init__.py" else file
