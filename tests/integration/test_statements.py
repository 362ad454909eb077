"""Postgres accepts every SQL statement in the source, against the migrated schema.

A piece of SQL that Postgres cannot prepare alone, such as a condition or a template, must be part
of a statement that it can prepare.
"""

import ast
import dataclasses
import importlib
import re
from pathlib import Path

import psycopg
import pytest
from django.db import connection

from consistency.operations import reencrypt
from consistency.operations.threads import erasing
from consistency.records.principal import Principal
from consistency.records.threads.models import Thread
from consistency.records.threads.search import thread_query

ROOT = Path(__file__).parents[2]
SQL = re.compile(r"\b(SELECT|INSERT INTO|UPDATE|DELETE FROM|FROM|WHERE|JOIN|AND|IS N\w+)\b|= %\(")
PARAMETER = re.compile(r"%%|%(\(\w+\))?[sb]")
# Settings and procedures, which PREPARE does not take.
UTILITY = re.compile(r"\s*(SET \w+ = \w+;|DO )")
# It reads the database of another checkpointer.
FOREIGN = {"portal.importing.sources.THREAD_IDS"}
BLANK = re.compile(r"(?<!')\{\w*\}")


def strings_in(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from strings_in(each)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from strings_in(vars(value))


def sql_of(file):
    """Yield the SQL in a module's constants, and what its functions put together from those."""
    source = file.read_text()
    if not SQL.search(source):
        return
    name = ".".join(file.relative_to(ROOT).with_suffix("").parts)
    namespace = vars(importlib.import_module(name))
    tree = ast.parse(source)
    for node in tree.body:
        for target in node.targets if isinstance(node, ast.Assign) else ():
            for text in strings_in(eval(ast.unparse(target), dict(namespace))):
                yield f"{name}.{ast.unparse(target)}", text
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            for node in constant_expressions(function):
                text = eval(ast.unparse(node), dict(namespace))
                if re.match(r"\s*(SELECT|WITH|INSERT|UPDATE|DELETE) ", str(text)):
                    yield f"{name}, line {node.lineno}", text


def constant_expressions(node):
    """The strings in a function that depend on nothing but its module's constants."""
    is_sum = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)
    if is_sum or isinstance(node, ast.JoinedStr | ast.Constant):
        names = [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
        if all(name.isupper() for name in names):
            yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from constant_expressions(child)


def built_from_arguments():
    """Examples of the statements that are put together from a caller's arguments or the models."""
    metadata = {"graph_id": "a", "assistant_id": "b", "other": 1}
    yield thread_query(Principal(1), metadata, {"field": 1}, "idle", ids=[])[0]
    for column in reencrypt._columns():
        yield reencrypt.STALE.format(**column._asdict())
        yield reencrypt.REPLACE.format(**column._asdict())
    yield from erasing._deletions(Thread, "id = %(thread)s")


def error_in(statement):
    # A null fits wherever a parameter does, whatever the type that the caller sends.
    text = PARAMETER.sub(lambda found: "%" if found[0] == "%%" else "NULL", statement)
    try:
        connection.ensure_connection()
        connection.connection.execute(f"PREPARE checked AS {text}; DEALLOCATE checked")
    except psycopg.Error as error:
        return str(error).partition("\n")[0]
    return None


def faults_in(pieces):
    errors = {text: error_in(text) for _, text in pieces}
    prepared = [text for text, error in errors.items() if not error]

    def is_covered(text):
        parts = BLANK.split(text)
        return any(all(part in each for part in parts) for each in prepared)

    return [
        f"{name}: {errors[text]}" for name, text in pieces if errors[text] and not is_covered(text)
    ]


@pytest.fixture(scope="module")
def pieces():
    files = [
        file for package in ("consistency", "portal") for file in ROOT.glob(f"{package}/**/*.py")
    ]
    found = [each for file in files if "migrations" not in file.parts for each in sql_of(file)]
    found += [("an example", text) for text in built_from_arguments()]
    return [
        (name, text)
        for name, text in found
        if SQL.search(text) and not UTILITY.match(text) and name not in FOREIGN
    ]


def test_every_statement_fits_the_schema(database, pieces):
    assert not (faults := faults_in(pieces)), "\n".join(faults)


@pytest.mark.parametrize(
    ("column", "place"),
    [("lone_crashes", "transitions.REQUEUE"), ("listed_at", "listed.IS_UNFINISHED")],
)
def test_a_misspelt_column_is_noticed(database, pieces, column, place):
    misspelt = [(name, text.replace(column, "typo")) for name, text in pieces if column in text]

    assert any(place in fault for fault in faults_in(misspelt))
