"""Which library calls reach the outside world, and whether they change it."""

import ast
import re
import sys
from typing import Any, Literal

from langchain_core.language_models import BaseLanguageModel

from portal.review.names import FunctionNames, Meaning

Reach = Literal["write", "read", "model"]

HTTP = r"requests|httpx|aiohttp|urllib3|http\.client"
SQL = (
    r"sqlite3|aiosqlite|psycopg2?|psycopg_pool|asyncpg|pymysql|mysql|pyodbc|"
    r"sqlalchemy|sqlmodel|duckdb|django\.db"
)
MONGO = r"pymongo|motor"
CLOUD = r"boto3|botocore|stripe|twilio|slack_sdk|googleapiclient|supabase|postgrest|github"
CHANGE = r"create|insert|upsert|update|modify|delete|put|post|send|publish|upload|cancel|refund"
# A library, the name that is called, what the call does, and how to say so. The first match counts.
CALLS: list[tuple[str, str, Reach, str]] = [
    (HTTP, "post|put|patch|delete", "write", "an HTTP write"),
    (HTTP, "get|head|options", "read", "an HTTP read"),
    ("smtplib|aiosmtplib|sendgrid|resend|yagmail|django.core.mail", "send.*", "write", "mail"),
    (
        SQL,
        "commit|save|a?create|bulk_.*|.*_or_create|delete|executemany",
        "write",
        "a database write",
    ),
    (SQL, "fetch.*|query|scalars?", "read", "a database read"),
    (
        MONGO,
        "(insert|update|delete|replace)_(one|many)|find_one_and_.*|bulk_write",
        "write",
        "a database write",
    ),
    (MONGO, "find|find_one|aggregate|count_documents", "read", "a database read"),
    (
        "redis",
        "[hm]?set(ex|nx)?|delete|[lr]push|[sxz]add|h?(in|de)cr(by)?|publish",
        "write",
        "a database write",
    ),
    ("redis", "[hm]?get|hgetall|exists|lrange|smembers", "read", "a database read"),
    (CLOUD, f"({CHANGE}|chat_post).*", "write", "a write to a service"),
    (CLOUD, "(list|retrieve|select|get_|describe_).*", "read", "a read from a service"),
    (
        "openai|anthropic|groq|litellm|ollama",
        "create|parse|a?completion|chat|generate",
        "model",
        "a model call",
    ),
]
RUNS = re.compile(r"a?(invoke|stream|batch)")
SQL_READ = re.compile(r"\W*(select|show|explain|pragma|describe)\b", re.I)
SQL_WRITE = re.compile(r"\b(insert|update|delete|merge|replace|create|drop|alter|truncate)\b", re.I)
# What a call of unknown origin must be named for the audit to say that it could not follow it.
SUSPECT = re.compile(rf"(?!update$|insert$)({CHANGE}|patch|execute|commit|save|charge)(_\w+)?")
INERT = {
    "pydantic",
    "pydantic_core",
    "typing_extensions",
    "langgraph",
    "langchain",
    "langchain_core",
    "consistency",
}


def reach_of(callee: Meaning, call: ast.Call, scope: FunctionNames) -> tuple[Reach, str] | None:
    name = callee.path.rpartition(".")[2]
    if RUNS.fullmatch(name) and _is_model(callee):
        return "model", "a model call"
    if _is_from(HTTP, callee) and name in ("request", "stream") and call.args:
        name = (scope.text(call.args[0]) or name).lower()
    if callee.path == "urllib.request.urlopen":
        has_body = any(_has_body(each) for each in _calls_behind(call, scope))
        return ("write", "an HTTP write") if has_body else ("read", "an HTTP read")
    if (
        _is_from(SQL, callee)
        and re.fullmatch("execute(script)?|exec|fetch(row|val)?", name)
        and call.args
    ):
        statement = scope.text(call.args[0]) or ast.unparse(call.args[0]).removeprefix("f")
        is_write = not SQL_READ.match(statement) and SQL_WRITE.search(statement)
        return ("write", "a database write") if is_write else ("read", "a database call")
    for library, names, reach, wording in CALLS:
        if _is_from(library, callee) and re.fullmatch(names, name):
            # Reading a reply, as in `httpx.post(...).json().get(...)`, is no second call.
            is_reply = library == HTTP and re.search(r"\.(json|headers)\.", callee.path)
            return None if is_reply else (reach, wording)
    return None


def unknown_library(callee: Meaning) -> str | None:
    """The package that it belongs to, if the audit cannot tell what that does."""
    package = callee.path.partition(".")[0]
    if package == "subprocess" or callee.path in ("os.system", "posix.system"):
        return "subprocess"
    is_known = package in INERT or package in sys.stdlib_module_names or _is_model(callee)
    if is_known or any(_is_from(library, callee) for library, *_ in CALLS):
        return None
    return package if package.isidentifier() and package != "None" else None


def _is_from(library: str, callee: Meaning) -> bool:
    return bool(re.match(rf"_?({library})\.", callee.path))


def _is_model(callee: Meaning) -> bool:
    if re.search(r"\.(init_chat_model|Chat(?!Prompt|Message)[A-Z]\w+)\b", callee.path):
        return True
    return _holds_model(callee.value) or bool(callee.owner and _holds_model(callee.owner.value))


def _holds_model(value: Any) -> bool:
    if issubclass(value if isinstance(value, type) else type(value), BaseLanguageModel):
        return True
    if not type(value).__module__.startswith("langchain"):
        return False
    fields = getattr(value, "__dict__", {})
    parts = [*map(fields.get, ("bound", "runnable", "first", "last")), *fields.get("middle", ())]
    return type(value).__name__ == "_ConfigurableModel" or any(map(_holds_model, parts))


def _calls_behind(call: ast.Call, scope: FunctionNames) -> list[ast.Call]:
    """`urlopen(...)` and the `Request(...)` that it is given."""
    given = [
        each for arg in call.args[:1] for each in scope.assigned.get(getattr(arg, "id", ""), [arg])
    ]
    requests = [e for e in given if isinstance(e, ast.Call) and "Request" in ast.unparse(e.func)]
    return [call, *requests]


def _has_body(call: ast.Call) -> bool:
    options = {each.arg: ast.unparse(each.value) for each in call.keywords}
    return len(call.args) > 1 or "data" in options or options.get("method", "'GET'") != "'GET'"
