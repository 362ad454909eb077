"""Which library calls reach the outside world, and whether they change it."""

import ast
import re
import sys
from typing import Any, Literal

from langchain_core.language_models import BaseLanguageModel

from portal.review.names import FunctionNames, Symbol

Reach = Literal["write", "read", "model"]

HTTP = r"requests|httpx|aiohttp|urllib3|http\.client"
SQL = (
    r"sqlite3|aiosqlite|psycopg2?|psycopg_pool|asyncpg|pymysql|mysql|pyodbc|"
    r"sqlalchemy|sqlmodel|duckdb|django\.db"
)
MONGO = r"pymongo|motor"
CLOUD = r"boto3|botocore|stripe|twilio|slack_sdk|googleapiclient|supabase|postgrest|github"
CHANGE = r"create|insert|upsert|update|modify|delete|put|post|send|publish|upload|cancel|refund"
# What a call does, and the words for it in a finding.
Access = tuple[Reach, str]
HTTP_WRITE: Access = "write", "an HTTP write"
HTTP_READ: Access = "read", "an HTTP read"
DB_WRITE: Access = "write", "a database write"
DB_READ: Access = "read", "a database read"
MODEL_CALL: Access = "model", "a model call"
# Patterns for the library and for the name that is called. The first match counts.
CALLS: list[tuple[str, str, Access]] = [
    (HTTP, "post|put|patch|delete", HTTP_WRITE),
    (HTTP, "get|head|options", HTTP_READ),
    ("smtplib|aiosmtplib|sendgrid|resend|yagmail|django.core.mail", "send.*", ("write", "mail")),
    (SQL, "commit|save|a?create|bulk_.*|.*_or_create|delete|executemany", DB_WRITE),
    (SQL, "fetch.*|query|scalars?", DB_READ),
    (MONGO, "(insert|update|delete|replace)_(one|many)|find_one_and_.*|bulk_write", DB_WRITE),
    (MONGO, "find|find_one|aggregate|count_documents", DB_READ),
    ("redis", "[hm]?set(ex|nx)?|delete|[lr]push|[sxz]add|h?(in|de)cr(by)?|publish", DB_WRITE),
    ("redis", "[hm]?get|hgetall|exists|lrange|smembers", DB_READ),
    (CLOUD, f"({CHANGE}|chat_post).*", ("write", "a write to a service")),
    (CLOUD, "(list|retrieve|select|get_|describe_).*", ("read", "a read from a service")),
    ("openai|anthropic|groq|litellm|ollama", "create|parse|a?completion|chat|generate", MODEL_CALL),
]
RUNS = re.compile(r"a?(invoke|stream|batch)")
SQL_READ = re.compile(r"\W*(select|show|explain|pragma|describe)\b", re.I)
SQL_WRITE = re.compile(r"\b(insert|update|delete|merge|replace|create|drop|alter|truncate)\b", re.I)
# A call that cannot be resolved is reported as not analysed if its name matches this.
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


def reach_of(callee: Symbol, call: ast.Call, scope: FunctionNames) -> Access | None:
    name = callee.path.rpartition(".")[2]
    if RUNS.fullmatch(name) and _is_model(callee):
        return MODEL_CALL
    if _is_from(HTTP, callee) and name in ("request", "stream") and call.args:
        name = (scope.text(call.args[0]) or name).lower()
    if callee.path == "urllib.request.urlopen":
        has_body = any(_has_body(each) for each in _calls_behind(call, scope))
        return HTTP_WRITE if has_body else HTTP_READ
    takes_sql = re.fullmatch("execute(script)?|exec|fetch(row|val)?", name)
    if _is_from(SQL, callee) and takes_sql and call.args:
        statement = scope.text(call.args[0]) or ast.unparse(call.args[0]).removeprefix("f")
        is_write = not SQL_READ.match(statement) and SQL_WRITE.search(statement)
        return DB_WRITE if is_write else ("read", "a database call")
    for library, names, access in CALLS:
        if _is_from(library, callee) and re.fullmatch(names, name):
            # Reading a reply, as in `httpx.post(...).json().get(...)`, is no second call.
            is_reply = library == HTTP and re.search(r"\.(json|headers)\.", callee.path)
            return None if is_reply else access
    return None


def unknown_library(callee: Symbol) -> str | None:
    """The callee's package, if the audit does not know what that package does."""
    package = callee.path.partition(".")[0]
    if package == "subprocess" or callee.path in ("os.system", "posix.system"):
        return "subprocess"
    is_known = package in INERT or package in sys.stdlib_module_names or _is_model(callee)
    if is_known or any(_is_from(library, callee) for library, *_ in CALLS):
        return None
    return package if package.isidentifier() and package != "None" else None


def _is_from(library: str, callee: Symbol) -> bool:
    return bool(re.match(rf"_?({library})\.", callee.path))


def _is_model(callee: Symbol) -> bool:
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
