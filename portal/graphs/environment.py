"""Applies the `env` key of `langgraph.json` to this process."""

import io
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from dotenv.main import resolve_variables
from dotenv.parser import parse_stream

from portal.graphs.config import ConfigError

logger = logging.getLogger(__name__)

# A project may not set these: Celery reads its variables late, and child processes reread ours.
RESERVED = ("INTERLOCK_", "CELERY_", "DJANGO_SETTINGS_MODULE")
# Projects often use these names for servers of their own.
SHARED = ("DATABASE_URL", "REDIS_URL")


def apply_env(env: str | dict[str, str] | None, folder: Path) -> None:
    """Set the project's variables, leaving alone any that the process already has."""
    values = _read_file(folder / env) if isinstance(env, str) else env or {}
    for name, value in values.items():
        if value is None:
            continue
        if name.startswith(RESERVED):
            logger.warning("env: %s is ignored. Set it in the real environment.", name)
            continue
        try:
            in_force = os.environ.setdefault(name, value)
        except (ValueError, OSError) as error:
            raise ConfigError(f"env: cannot set {name!r}: {error}.") from error
        if name in SHARED and in_force != value:
            logger.warning(
                "env: %s is ignored, because it already names Interlock's own server. "
                "Use another variable for your graphs' server.",
                name,
            )


def _read_file(path: Path) -> Mapping[str, str | None]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        # Git ignores .env, so a fresh clone has none, and production uses real variables.
        logger.warning("env: %s does not exist, so only the real environment is used.", path)
        return {}
    except OSError as error:
        raise ConfigError(f"env: {path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"env: {path} is not UTF-8 text. Save it as UTF-8.") from error

    pairs = []
    for binding in parse_stream(io.StringIO(text)):
        if binding.error:
            # The line may hold a secret, so it is not quoted.
            source = binding.original.string
            line = binding.original.line + source[: -len(source.lstrip())].count("\n")
            raise ConfigError(f"env: {path}, line {line}: expected NAME=value.")
        if binding.key:
            pairs.append((binding.key, binding.value))
    return resolve_variables(pairs, override=False)
