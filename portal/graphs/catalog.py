"""The graphs that this process serves."""

import copy
import functools
import importlib
import sysconfig
import traceback
import uuid
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore, TTLConfig

from consistency.base.graph import Graph
from consistency.base.values.trust import trust
from consistency.versions.describe import state_classes
from portal import bundled
from portal.graphs.config import Config, ConfigError, GraphEntry, read_config
from portal.graphs.dependencies import check_dependencies, locate
from portal.graphs.environment import apply_env
from portal.graphs.factories import Factory, compile_graph
from portal.graphs.importer import Importer
from portal.graphs.layout import Layout
from portal.graphs.options import GraphOptions, Options, find_class, suggest

BUNDLED_CONFIG = bundled.AGENTS / "langgraph.json"
# Clients store assistant ids, so this must never change.
ASSISTANT_NAMESPACE = uuid.UUID("3f0c6f0e-5b1d-4c57-9a55-1c6e0d7a42b9")


@functools.cache
def assistant_id_of(graph: str) -> str:
    return str(uuid.uuid5(ASSISTANT_NAMESPACE, graph))


@dataclass(frozen=True, kw_only=True)
class DeployedGraph:
    name: str
    description: str | None
    options: GraphOptions
    source: Graph | Factory
    store_ttl: TTLConfig = field(default_factory=TTLConfig)

    @property
    def assistant_id(self) -> str:
        return assistant_id_of(self.name)

    @property
    def is_factory(self) -> bool:
        return isinstance(self.source, Factory)

    @asynccontextmanager
    async def open(
        self,
        config: RunnableConfig,
        *,
        context: Any = None,
        for_run: bool,
        store: BaseStore | None = None,
    ) -> AsyncIterator[Graph]:
        """The compiled graph, with no checkpointer. A factory is called each time."""
        if isinstance(self.source, Factory):
            async with self.source.open(config, context, store, for_run) as graph:
                _trust_classes(state_classes(graph))
                yield _with_store(graph, store)
        else:
            yield _with_store(self.source, store)


@dataclass(frozen=True, kw_only=True)
class Catalog:
    path: Path
    graphs: dict[str, DeployedGraph]
    options: Options

    @property
    def bundled(self) -> bool:
        return self.path == BUNDLED_CONFIG


def load_catalog(path: Path | None) -> Catalog:
    """Load a project: by default the one in the current folder, or else the bundled agents.

    This runs the project's code, and changes `os.environ` and how modules are found, so a
    process serves one project. Read our own settings first.
    """
    if path is None:
        path = Path("langgraph.json") if Path("langgraph.json").exists() else BUNDLED_CONFIG
    path = path.parent.resolve() / path.name
    try:
        config = read_config(path)
        graphs = _load_graphs(config, path.parent)
        return Catalog(path=path, graphs=graphs, options=config.interlock)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error.__cause__


def _load_graphs(config: Config, folder: Path) -> dict[str, DeployedGraph]:
    uv_root = [config.source.root] if config.source else []
    dependencies = check_dependencies([*config.dependencies, *uv_root], folder)
    files = {name: locate(folder, e.source) for name, e in config.graphs.items() if e.is_file}
    for name, file in files.items():
        if file.suffix != ".py" or not file.is_file():
            raise ConfigError(f'graph "{name}": there is no Python file {file}.')
    apply_env(config.env, folder)
    layout = Layout(folder, dependencies, list(files.values()))
    importer = Importer(layout)
    importer.install()
    trust(folders=[*layout.folders, *layout.packages, *files.values()])

    graphs = {}
    for name, entry in config.graphs.items():
        try:
            module = importer.import_file(files[name]) if entry.is_file else _import(entry.source)
            source = _source_in(module, entry)
        except (Exception, SystemExit) as error:
            raise ConfigError(f'graph "{name}": {_explain(error, layout)}') from error
        graphs[name] = DeployedGraph(
            name=name,
            description=entry.description,
            options=config.interlock.graphs.get(name, GraphOptions()),
            source=source,
            store_ttl=config.store_ttl,
        )
    _resolve_options(config)
    return graphs


def _with_store(graph: Graph, store: BaseStore | None) -> Graph:
    """Replaces a store that the graph was compiled with, since all clients would share that one."""
    if store is not None:
        graph = copy.copy(graph)
        graph.store = store
    return graph


def _import(name: str) -> ModuleType:
    """Import a module by name, and trust the package that it belongs to."""
    module = importlib.import_module(name)
    parts = name.split(".")
    for length in range(1, len(parts) + 1):
        package = importlib.import_module(".".join(parts[:length]))
        # A namespace package such as `google` has no file, and also holds other people's code.
        if file := getattr(package, "__file__", None):
            place = Path(file).parent if hasattr(package, "__path__") else Path(file)
            trust(folders=[place])
            break
    return module


def _source_in(module: ModuleType, entry: GraphEntry) -> Graph | Factory:
    value: object = module
    for name in entry.attribute.split("."):
        if not hasattr(value, name):
            public = [each for each in dir(value) if not each.startswith("_")]
            raise ConfigError(f'{entry.source} has no "{name}". {suggest(name, public)}')
        value = getattr(value, name)
    if isinstance(value, Pregel | StateGraph):
        graph = compile_graph(value)
        _trust_classes(state_classes(graph))
        return graph
    if not callable(value) or isinstance(value, type):
        raise ConfigError(
            f"{entry.path} is of type {type(value).__name__}. "
            "Expected a graph, a StateGraph, or a function that makes one."
        )
    return Factory(value)


def _trust_classes(classes: Iterable[type]) -> None:
    trust(names=[f"{each.__module__}.{each.__qualname__}" for each in classes])


def _resolve_options(config: Config) -> None:
    """Find the classes that the options name, so that a misspelt one stops start-up."""
    key = "interlock.allowed_types"
    try:
        _trust_classes(map(find_class, config.interlock.allowed_types))
        for name, options in config.interlock.graphs.items():
            key = f"interlock.graphs.{name}.retry.on"
            if options.retry:
                _ = options.retry.errors
    except ValueError as error:
        raise ConfigError(f"{key}: {error}") from error


def _explain(error: BaseException, layout: Layout) -> str:
    """The error, and the last line of the project's own code that led to it."""
    if isinstance(error, ConfigError):
        return str(error)
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    cause = f"{type(error).__name__}: {error}"
    # The virtual environment, and even Interlock, may sit inside the project's folder.
    not_theirs = (sysconfig.get_path("purelib"), str(Path(__file__).parent))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if layout.holds(Path(frame.filename)) and not frame.filename.startswith(not_theirs):
            return f"{frame.filename}, line {frame.lineno}: {cause}"
    return cause
