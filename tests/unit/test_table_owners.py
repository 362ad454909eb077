"""Each table is written from one folder, its owner. Other code calls functions there."""

import ast
import re
from pathlib import Path

import pytest
from django.apps import apps

ROOT = Path(__file__).parents[2]
MODELS = {
    model.__name__: model
    for model in apps.get_models()
    if model.__module__.startswith(("consistency.", "portal."))
}
# A table belongs to the folder of its model, unless it is listed here.
OWNERS = {
    model._meta.db_table: str(Path(*model.__module__.split(".")[:-1])) for model in MODELS.values()
} | {
    # Single statements write a run together with its thread.
    "consistency_thread": "consistency/records",
    "consistency_run": "consistency/records",
    "consistency_attempt": "consistency/records",
    "consistency_graphshape": "consistency/records",
    # Restoring an archive writes these as well as the checkpointer.
    "consistency_checkpoint": "consistency/storage",
    "consistency_pendingwrite": "consistency/storage",
    "consistency_blob": "consistency/storage",
    "consistency_statemigration": "consistency/storage/checkpoints",
    "consistency_worker": "consistency/queue",
    "consistency_client": "portal/access",
    "django_session": "portal/access",
}
# These fill in a table's name as they run. The first two take their tables from the models.
COMPUTE_TABLE_NAMES = {
    "consistency/operations/reencrypt.py",
    "consistency/operations/threads/erasing.py",
    "consistency/storage/archives/tables.py",
}
SQL_WRITE = re.compile(r"\b(?:INSERT\s+INTO|DELETE\s+FROM|TRUNCATE|UPDATE)\s+([a-z_]*\{|[a-z_]+)")
ORM_WRITE = re.compile(r"a?(bulk_)?(create|update|delete|save|get_or_create|update_or_create)")


def models_in(node, variables):
    """The models that a chain of calls starts from, also through a variable or a function."""
    while isinstance(node, ast.Call | ast.Attribute):
        node = node.func if isinstance(node, ast.Call) else node.value
    name = getattr(node, "id", "")
    return {name} if name in MODELS else variables.get(name, set())


def tables_written(source):
    nodes = list(ast.walk(ast.parse(source)))
    variables = {}
    for node in nodes:
        if isinstance(node, ast.Assign) and ".objects." in ast.unparse(node.value):
            variables[ast.unparse(node.targets[0])] = models_in(node.value, variables)
        elif isinstance(node, ast.FunctionDef) and isinstance(node.returns, ast.Subscript):
            variables[node.name] = models_in(node.returns.slice, {})
    tables = set(SQL_WRITE.findall(source))
    for node in nodes:
        if isinstance(node, ast.Call) and ORM_WRITE.fullmatch(getattr(node.func, "attr", "")):
            tables |= {MODELS[name]._meta.db_table for name in models_in(node, variables)}
    return tables


def trespasses(path, source):
    return [
        f"{path} writes {table}, which belongs to {OWNERS.get(table, 'no folder')}"
        for table in tables_written(source)
        if not (table.endswith("{") and path in COMPUTE_TABLE_NAMES)
        and not path.startswith(f"{OWNERS.get(table)}/")
    ]


def test_only_its_owner_writes_a_table():
    files = [
        file for package in ("consistency", "portal") for file in ROOT.glob(f"{package}/**/*.py")
    ]
    sources = {str(file.relative_to(ROOT)): file.read_text() for file in files}

    assert [
        found
        for path, source in sources.items()
        if "/migrations/" not in path
        for found in trespasses(path, source)
    ] == []


@pytest.mark.parametrize(
    "source",
    [
        'SQL = "WITH gone AS (DELETE FROM consistency_run) SELECT 1"',
        'SQL = """UPDATE\n consistency_thread SET fence = NULL"""',
        'SQL = f"INSERT INTO consistency_{table} DEFAULT VALUES"',
        "Effect.objects.filter(id=1).delete()",
        "idle = Thread.objects.filter(status='idle')\nidle.update(fence=None)",
    ],
)
def test_a_write_from_another_folder_is_noticed(source):
    assert trespasses("portal/retention/removing.py", source)
