"""Checking an answer before it is used."""

from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

from consistency.base.errors import Invalid


def check_schema(answer: Any, schema: dict[str, Any] | None, hint: str = "") -> None:
    if schema is None:
        return
    # With an empty registry, a `$ref` to another host is an error and is never fetched.
    validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    try:
        error = best_match(validator.iter_errors(answer))
    except Exception as fault:
        raise Invalid(f"The question's response_schema is broken: {fault}") from fault
    if error:
        place = f" at {error.json_path}" if error.absolute_path else ""
        raise Invalid(
            f"The answer does not fit the question{place}: {error.message}. {hint}".strip()
        )


def fits(answer: Any, schema: dict[str, Any] | None) -> bool:
    try:
        check_schema(answer, schema)
    except Invalid:
        return False
    return True
