"""What clients send to create, change and find threads."""

from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from langgraph.types import Command
from pydantic import AfterValidator, Field, model_validator

from consistency.records.threads.rows import Ttl
from portal.api.listing import SortedPage
from portal.api.selecting import check_path
from portal.protocol.bodies import LARGEST_PAGE, Body, Items, Name, RunCommand
from portal.store.items import LONGEST_TTL

Strategy = Literal["delete", "keep_latest"]
SortBy = Literal["thread_id", "status", "created_at", "updated_at", "state_updated_at"]


class ThreadTtl(Body):
    ttl: float = Field(gt=0, le=LONGEST_TTL, description="Minutes since the thread last changed.")
    strategy: Strategy = "delete"

    def stored(self) -> Ttl:
        return Ttl(timedelta(minutes=self.ttl), self.strategy)


class StepUpdate(Body):
    values: Any = None
    command: RunCommand | None = None
    as_node: str

    @model_validator(mode="after")
    def _values_or_command(self) -> Self:
        if self.command and (self.values or self.command.resume is not None):
            raise ValueError("a command goes without values, and has only update and goto")
        return self

    @property
    def update(self) -> Any:
        command = self.command
        return Command(update=command.update, goto=command.targets) if command else self.values


class Superstep(Body):
    updates: Items[StepUpdate] = Field(min_length=1, max_length=LARGEST_PAGE)


class ThreadCreate(Body):
    thread_id: Name | None = None
    metadata: dict[str, Any] = {}
    if_exists: Literal["raise", "do_nothing"] = "raise"
    ttl: ThreadTtl | None = None
    supersteps: Items[Superstep] = Field(default=[], max_length=LARGEST_PAGE)


class ThreadPatch(Body):
    metadata: dict[str, Any] = {}
    ttl: ThreadTtl | None = None


class ThreadFilter(Body):
    metadata: dict[str, Any] = {}
    values: dict[str, Any] = {}
    status: Literal["idle", "busy", "interrupted", "error"] | None = None


class ThreadSearch(ThreadFilter, SortedPage):
    ids: Items[Name] | None = Field(default=None, max_length=LARGEST_PAGE)
    sort_by: SortBy = "created_at"
    select: Items[str] = []
    extract: dict[str, Annotated[str, AfterValidator(check_path)]] = Field(
        default={}, max_length=10, fail_fast=True
    )


class Prune(Body):
    thread_ids: Items[Name] = Field(max_length=LARGEST_PAGE)
    strategy: Strategy = "delete"
