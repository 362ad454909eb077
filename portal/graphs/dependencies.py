"""Checks the `dependencies` key of `langgraph.json`. Nothing is ever installed."""

import logging
import os
import re
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from portal.graphs.config import ConfigError

logger = logging.getLogger(__name__)


def locate(folder: Path, relative: str) -> Path:
    """An absolute path that keeps its symbolic links, whose targets vary between deploys."""
    return Path(os.path.normpath(folder / relative.replace("\\", "/")))


def check_dependencies(dependencies: list[str], folder: Path) -> list[Path]:
    """Return the local folders, having checked that the named packages are installed."""
    folders = []
    for dependency in dependencies:
        path = locate(folder, re.sub(r"\[.*\]$", "", dependency))
        if path.is_dir():
            folders.append(path)
        elif path.is_file() or re.match(r"[\w+]+://", dependency):
            continue  # An archive or a URL does not say which package it holds.
        elif dependency.startswith((".", "/")):
            raise ConfigError(f'dependencies: "{dependency}": there is no folder {path}.')
        else:
            _check_installed(dependency)
    return folders


def _check_installed(dependency: str) -> None:
    try:
        wanted = Requirement(dependency)
    except InvalidRequirement as error:
        raise ConfigError(
            f'dependencies: "{dependency}" is neither a folder nor the name of a package.'
        ) from error
    if wanted.marker and not wanted.marker.evaluate():
        return
    try:
        version = metadata.version(wanted.name)
    except metadata.PackageNotFoundError as error:
        raise ConfigError(
            f'dependencies: "{dependency}" is not installed. '
            f"Install it where Interlock is installed: pip install '{dependency}'"
        ) from error
    if not wanted.specifier.contains(version, prereleases=True):
        logger.warning("dependencies: %s is wanted, but %s is installed.", dependency, version)
