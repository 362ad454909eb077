"""The result of a `state` subcommand, as text and as JSON, and helpers for printing it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rich import progress
from rich.console import Console
from rich.markup import escape

from consistency.base.values.jsonform import to_json
from portal.deployment import Deployment, deployments, find_deployment
from portal.text import visible


@dataclass
class Report:
    is_ok: bool = True
    graphs: list[dict[str, Any]] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    def say(self, line: str, depth: int = 0) -> None:
        self.lines.append("  " * depth + line)

    def as_json(self) -> str:
        return to_json({"ok": self.is_ok, "graphs": self.graphs}).decode()

    def as_text(self) -> str:
        """Escapes control characters, because thread ids and values come from clients."""
        return "\n".join(visible(line).replace("\n", "\\n") for line in self.lines)


def chosen(names: list[str]) -> list[Deployment]:
    return [find_deployment(name) for name in names or deployments()]


def counted(number: int, noun: str = "thread") -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextlib.contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Draws on standard error. Yields `show(done, total=None, note="")`, which updates the bar."""
    console = Console(stderr=True)
    columns = (
        progress.TextColumn(escape(title).replace("{", "{{").replace("}", "}}")),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}"),
    )
    with progress.Progress(*columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)

        def show(done: int, total: int | None = None, note: str = "") -> None:
            bar.update(task, completed=done, total=total, description=note)

        yield show
