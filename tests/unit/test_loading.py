"""Loading users' projects. Each runs in a forked process, because loading changes imports."""

import asyncio
import importlib
import json
import multiprocessing
import os
import sys
import textwrap
import threading
import traceback
from pathlib import Path

import pytest

from consistency.base.values.trust import is_allowed, may_import
from portal.graphs.catalog import load_catalog
from portal.graphs.config import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

BUILDER = """
from dataclasses import dataclass
from typing import TypedDict
from langgraph.graph import StateGraph

@dataclass
class Item:
    name: str

class State(TypedDict, total=False):
    said: str
    item: Item

def build(said="hello"):
    builder = StateGraph(State)
    builder.add_node("say", lambda state: {"said": said})
    builder.set_entry_point("say")
    return builder

builder = build()
graph = builder.compile()
"""


def isolated(check):
    """Run `check` now, in a child process, and fail with its traceback."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run():
        try:
            check()
            sender.send(None)
        except BaseException:
            sender.send(traceback.format_exc())

    child = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    child.start()
    sender.close()
    failure = receiver.recv()
    child.join()
    if failure:
        pytest.fail(failure, pytrace=False)


@pytest.fixture
def project(tmp_path):
    def write(files, graphs="./graph.py:graph", folder="checkout", **config):
        graphs = {"main": graphs} if isinstance(graphs, str) else graphs
        text = json.dumps({"dependencies": ["."], "graphs": graphs, **config})
        for name, content in {"app.json": text, **files}.items():
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(content), encoding="utf-8")
        return tmp_path / folder / "app.json"

    return write


def said(deployed, config=None, for_run=True, context=None):
    async def run():
        async with deployed.open(config or {}, context=context, for_run=for_run) as graph:
            assert graph.checkpointer is None
            return (await graph.ainvoke({"said": ""}))["said"]

    return asyncio.run(run())


def module_of(deployed):
    return sys.modules[deployed.source.builder.state_schema.__module__]


# What can be exported


@pytest.mark.parametrize(
    ("code", "is_factory"),
    [
        ("it = graph", False),
        ("it = builder", False),
        ("it = builder.compile(checkpointer=InMemorySaver())", False),
        ("@entrypoint(checkpointer=InMemorySaver())\ndef it(_): return {'said': 'hello'}", False),
        ("def it(): return builder", True),
        ("def it(): return builder.compile(checkpointer=InMemorySaver())", True),
        ("def it(word='hello', **rest): return build(word)", True),
        ("def it(anything, /): return build(anything['configurable']['word'])", True),
        ("async def it(config=None): return build(config['configurable']['word'])", True),
        ("@contextmanager\ndef it(config): yield graph", True),
        ("@asynccontextmanager\nasync def it(): yield graph", True),
        ("async def it(): yield graph", True),
        ("def it(r: 'ServerRuntime', c): return build(c['configurable']['word'])", True),
    ],
)
def test_every_kind_of_export_runs(project, code, is_factory):
    imports = (
        "from contextlib import asynccontextmanager, contextmanager\n"
        "from langgraph.checkpoint.memory import InMemorySaver\n"
        "from langgraph.func import entrypoint\n"
    )
    path = project({"graph.py": imports + BUILDER + code}, "./graph.py:it")

    @isolated
    def check():
        deployed = load_catalog(path).graphs["main"]
        assert deployed.is_factory is is_factory
        assert said(deployed, {"configurable": {"word": "hello"}}) == "hello"


def test_factory_gets_its_typed_context_only_for_a_run(project):
    code = """
from langgraph_sdk.runtime import ServerRuntime
def it(runtime: ServerRuntime[Item]):
    run = runtime.execution_runtime
    return build(run.context.name if run else runtime.access_context)
"""
    path = project({"graph.py": BUILDER + code}, "./graph.py:it")

    @isolated
    def check():
        deployed = load_catalog(path).graphs["main"]
        assert said(deployed, context={"name": "first"}) == "first"
        assert said(deployed, context={"name": "second"}) == "second"
        assert said(deployed, for_run=False) == "threads.read"


def test_sync_factory_runs_off_the_loop_and_sees_the_runs_failure(project):
    code = """
import contextlib, contextvars, threading
tracing = contextvars.ContextVar("tracing", default="off")
threads = []
@contextlib.contextmanager
def managed():
    threads.append(threading.current_thread())
    token = tracing.set("on")
    try:
        yield graph
    except KeyError:
        threads.append(threading.current_thread())
        tracing.reset(token)
def it():
    threads.append(threading.current_thread())
    return managed()
"""
    path = project({"graph.py": BUILDER + code}, "./graph.py:it")

    async def run():
        deployed = load_catalog(path).graphs["main"]
        module = sys.modules["graph"]
        with pytest.raises(KeyError, match="on"):
            async with deployed.open({}, for_run=True):
                raise KeyError(module.tracing.get())
        assert module.tracing.get() == "off"
        assert len(module.threads) == 3
        assert threading.current_thread() not in module.threads

    isolated(lambda: asyncio.run(run()))


def test_default_is_the_current_folder_and_then_the_bundled_agents(project, tmp_path):
    path = project({"graph.py": BUILDER})
    path.rename(path.with_name("langgraph.json"))

    @isolated
    def check():
        os.chdir(tmp_path)
        catalog = load_catalog(None)
        assert catalog.bundled
        assert catalog.graphs["booking"].assistant_id == "7760e698-135d-5f96-be41-e5434a2304a5"
        os.chdir(path.parent)
        catalog = load_catalog(None)
        assert (list(catalog.graphs), catalog.bundled) == (["main"], False)


# Module names


@pytest.mark.parametrize(
    ("file", "packages", "dependency", "name", "other_spellings"),
    [
        ("graph.py", [], ".", "graph", []),
        ("graph.py", ["."], ".", "_project.graph", ["graph", "checkout.graph"]),
        ("app/graph.py", [".", "app"], ".", "_project.app.graph", ["app.graph"]),
        ("src/app/graph.py", ["src/app"], ".", "app.graph", ["src.app.graph"]),
        ("src/graph.py", [], ".", "graph", ["src.graph"]),
        ("app/graph.py", ["app"], "./app", "app.graph", ["graph"]),
        ("app/graph.py", [], "./app", "app.graph", ["graph"]),
        ("app/__init__.py", [], ".", "app", []),
        ("agents/graph.py", [], ".", "agents.graph", []),
        ("agents/graph.py", ["agents"], ".", "agents.graph", []),
        ("my-app/v1.2/graph.new.py", [], ".", "my-app.v1_2.graph_new", []),
        ("../lib/graph.py", ["../lib"], "../lib", "lib.graph", ["graph"]),
        ("../lib/graph.py", [], ".", "graph", []),
    ],
)
def test_a_file_is_one_module_with_a_stable_name(
    project, file, packages, dependency, name, other_spellings
):
    files = {f"{package}/__init__.py": "" for package in packages}
    files[file] = "from .words import WORD\n" + BUILDER + "graph = build(WORD).compile()"
    files[str(Path(file).with_name("words.py"))] = "WORD = 'relative'"
    path = project(files, f"{file}:graph", dependencies=[dependency])

    @isolated
    def check():
        importlib.import_module("agents.sandbox")
        deployed = load_catalog(path).graphs["main"]
        module = module_of(deployed)
        assert said(deployed) == "relative"
        assert module.Item.__module__ == name
        assert is_allowed(module.Item)
        for spelling in [name, *other_spellings]:
            assert importlib.import_module(spelling) is module


def test_a_shared_file_runs_once_however_it_is_reached(project):
    files = {
        "src/app/__init__.py": "runs = []",
        "src/app/graph.py": "import app; app.runs.append(1)\nimport src.app.cycle\n" + BUILDER,
        "src/app/cycle.py": "from src.app import graph as partial\nimport src.app.cycle as me",
        "other.py": "from src.app.graph import graph",
    }
    graphs = {"a": "./other.py:graph", "b": "./src/app/graph.py:builder", "c": "app.graph:graph"}
    path = project(files, graphs)

    @isolated
    def check():
        modules = {module_of(each) for each in load_catalog(path).graphs.values()}
        cycle = sys.modules["app.cycle"]
        assert modules == {cycle.partial}
        assert cycle.me is cycle
        assert sys.modules["app"].runs == [1]


@pytest.mark.parametrize("marker", ["notes.txt", "__init__.py", "pyproject.toml"])
def test_files_with_one_name_stay_apart(project, marker):
    files = {}
    for each in "ab":
        files[f"{each}/{marker}"] = ""
        files[f"{each}/words.py"] = f"WORD = '{each}'"
        files[f"{each}/graph.py"] = BUILDER + "from .words import WORD\ngraph = build(WORD)"
    graphs = {each: f"./{each}/graph.py:graph" for each in "ab"}
    path = project(files, graphs, dependencies=["./a", "./b"])

    @isolated
    def check():
        loaded = load_catalog(path).graphs
        assert [said(loaded[each]) for each in "ab"] == ["a", "b"]
        with pytest.raises(ImportError, match=r"could be .*a/words.py or .*b/words.py"):
            importlib.import_module("words")


@pytest.mark.parametrize(
    "file", ["json.py", "wave.py", "httpx.py", "portal/graph.py", "langgraph/graph.py"]
)
def test_a_file_named_like_another_module_does_not_replace_it(project, file):
    name = file.removesuffix(".py").partition("/")[0]
    path = project({file: f"import {name} as other\n" + BUILDER}, f"./{file}:graph")

    @isolated
    def check():
        module = module_of(load_catalog(path).graphs["main"])
        assert module.__file__ == str(path.parent / file)
        assert module.__name__.startswith("_project.")
        # `langgraph` is a namespace package, so the project's folder joins it, but last.
        found_first = module.other.__file__ or next(iter(module.other.__path__))
        assert str(path.parent) not in found_first


def test_an_installed_copy_of_the_project_does_not_hide_its_source(project):
    files = {"pyproject.toml": "[project]\nname = 'vine'", "src/vine/__init__.py": BUILDER}
    path = project(files, "./src/vine/__init__.py:graph")

    @isolated
    def check():
        module = module_of(load_catalog(path).graphs["main"])
        assert (module.__name__, Path(module.__file__).parents[2]) == ("vine", path.parent)


def test_the_checkouts_name_and_its_data_folders_displace_nothing(project, tmp_path):
    files = {
        "__init__.py": "",
        "graph.py": "from vendor import WORD\n" + BUILDER + "graph = build(WORD).compile()",
        "vendor/prices.csv": "",
        "../elsewhere/vendor.py": "WORD = 'vendor'",
    }
    path = project(files, folder="graph")

    @isolated
    def check():
        sys.path.append(str(tmp_path / "elsewhere"))
        deployed = load_catalog(path).graphs["main"]
        assert said(deployed) == "vendor"
        assert importlib.import_module("graph") is module_of(deployed)


def test_a_symbolic_link_keeps_the_name_of_the_link(project):
    path = project({"../release-7/real.py": BUILDER})
    (path.parent / "graph.py").symlink_to("../release-7/real.py")

    @isolated
    def check():
        module = module_of(load_catalog(path).graphs["main"])
        assert module.__name__ == "graph"
        assert is_allowed(module.Item)


# Trust and options


def test_only_own_declared_and_listed_classes_are_trusted(project, tmp_path):
    model = "from dataclasses import dataclass\n@dataclass\nclass {}: pass\n"
    files = {
        "../elsewhere/vendor.py": "".join(map(model.format, ["Declared", "Listed", "Other"])),
        "../elsewhere/shipped/__init__.py": model.format("Shipped"),
        "../elsewhere/shipped/graph.py": BUILDER,
        "graph.py": "import vendor\n" + BUILDER.replace("item: Item", "item: vendor.Declared"),
        "late.py": model.format("Late"),
    }
    graphs = {"main": "./graph.py:graph", "shipped": "shipped.graph:graph"}
    path = project(files, graphs, interlock={"allowed_types": ["vendor.Listed"]})

    @isolated
    def check():
        sys.path.append(str(tmp_path / "elsewhere"))
        load_catalog(path)
        vendor = sys.modules["vendor"]
        assert is_allowed(vendor.Declared)
        assert is_allowed(vendor.Listed)
        assert not is_allowed(vendor.Other)
        assert is_allowed(sys.modules["shipped"].Shipped)
        assert may_import("late", "Late")


def test_retry_may_name_the_projects_own_errors(project):
    options = {"graphs": {"main": {"retry": {"on": ["graph.Busy"]}}}}
    path = project({"graph.py": BUILDER + "class Busy(Exception): pass"}, interlock=options)

    @isolated
    def check():
        deployed = load_catalog(path).graphs["main"]
        assert deployed.options.retry.covers(module_of(deployed).Busy())
        assert not deployed.options.retry.covers(ConnectionError())


# The environment


def test_env_file_is_set_before_import_and_the_real_environment_wins(project):
    files = {
        ".env": "\ufeffFIRST=file\r\nexport SECOND='file'\r\nBOTH=${FIRST}-${SECOND}\r\n"
        "CELERY_BROKER_URL=theirs\r\nINTERLOCK_ANYTHING=theirs",
        "graph.py": BUILDER + "import os\ngraph = build(os.environ['BOTH'])",
    }
    path = project(files, env=".env")

    @isolated
    def check():
        os.environ["SECOND"] = "real"
        assert said(load_catalog(path).graphs["main"]) == "file-real"
        assert os.environ["SECOND"] == "real"
        assert "theirs" not in os.environ.values()


@pytest.mark.parametrize(("env", "expected"), [({"WORD": "set"}, "set"), ("absent.env", "unset")])
def test_env_may_be_a_mapping_or_a_file_that_is_missing(project, env, expected):
    code = BUILDER + "import os\ngraph = build(os.environ.get('WORD', 'unset'))"
    path = project({"graph.py": code}, env=env)

    @isolated
    def check():
        assert said(load_catalog(path).graphs["main"]) == expected


# Errors


@pytest.mark.parametrize(
    ("files", "config", "message"),
    [
        ({"graph.py": "\ndef broken(:"}, {}, r"graph.py, line 2: SyntaxError"),
        ({"graph.py": "import absent"}, {}, r"graph.py, line 1: ModuleNotFoundError.*absent"),
        ({"graph.py": "import sys\nsys.exit(3)"}, {}, r"graph.py, line 2: SystemExit: 3"),
        (
            {"graph.py": "import helper", "helper.py": "import json\n\njson.loads('')"},
            {},
            r'graph "main": \S+helper.py, line 3: JSONDecodeError',
        ),
        ({}, {"graphs": "./graph.py:grap"}, r'has no "grap". Did you mean "graph"\?'),
        ({}, {"graphs": "./absent.py:graph"}, r'graph "main": there is no Python file'),
        ({}, {"graphs": "absent.module:graph"}, r"No module named 'absent'"),
        ({"graph.py": "graph = 1"}, {}, r"is of type int"),
        ({"graph.py": "def graph(a, b): pass"}, {}, r"this one takes \(a, b\)"),
        ({"graph.py": BUILDER + "graph = StateGraph(State)"}, {}, r"must have an entrypoint"),
        ({}, {"dependencies": ["httpx>=0.1", "not-installed"]}, r'"not-installed" is not instal'),
        ({}, {"dependencies": ["./absent"]}, r"there is no folder"),
        ({".env": "A=1\n\nnot a setting"}, {"env": ".env"}, r"line 3: expected NAME=value\.$"),
        ({}, {"interlock": {"allowed_types": ["graph.Nope"]}}, r"allowed_types: cannot find"),
        (
            {},
            {"interlock": {"graphs": {"main": {"retry": {"on": ["dict"]}}}}},
            r'main.retry.on: "dict" is not a kind of Exception',
        ),
    ],
)
def test_a_broken_project_gets_one_clear_message(project, files, config, message):
    path = project({"graph.py": BUILDER, **files}, **config)

    @isolated
    def check():
        with pytest.raises(ConfigError, match=message) as raised:
            load_catalog(path)
        assert str(raised.value).startswith(f"{path}: ")
