"""What clients send. A parameter is honoured or refused by name, never ignored."""

import uuid
from typing import Annotated, Any, Literal, Self, TypeVar

from langgraph.types import Send
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from consistency.base.errors import Invalid
from consistency.engine.stream_modes import STREAM_MODES

LONGEST_NAME = 255
LARGEST_PAGE = 1000
RESERVED_CONFIG = ("__", "checkpoint_", "langgraph_auth")


def check_thread_id(thread_id: str) -> str:
    is_plain = thread_id.isprintable() and "/" not in thread_id and thread_id.strip(".")
    if not is_plain or len(thread_id) > LONGEST_NAME:
        raise Invalid(f"A thread id is 1 to {LONGEST_NAME} printable characters, with no slash.")
    return thread_id


def _known_mode(mode: str) -> str:
    if mode not in STREAM_MODES:
        raise ValueError(f"{mode!r} is not supported. Choose from: {', '.join(STREAM_MODES)}")
    return mode


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


T = TypeVar("T")
# Stop at the first wrong item: describing a million of them would take gigabytes.
Items = Annotated[list[T], Field(fail_fast=True)]
Name = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=10_000)]
StreamMode = Annotated[str, AfterValidator(_known_mode)]
Gates = Items[str] | Literal["*"] | None


class Body(BaseModel):
    model_config = ConfigDict(strict=True, json_schema_extra={"additionalProperties": False})

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected a JSON object")
        fields = cls.__pydantic_fields__
        for key, value in given.items():
            if key not in fields and value is not None:
                raise ValueError(f"the parameter {key!r} is not supported")
        # Clients send null for what they leave unset.
        return {key: value for key, value in given.items() if value is not None or key == "resume"}


class CheckpointRef(Body):
    thread_id: str | None = None
    checkpoint_ns: Name = ""
    checkpoint_id: Name | None = None
    checkpoint_map: dict[str, Any] | None = None


class StateQuery(Body):
    checkpoint: CheckpointRef
    subgraphs: bool = False
    select: Items[str] = []


class CheckpointConfig(Body):
    configurable: CheckpointRef


class HistoryQuery(Body):
    limit: int = Field(default=10, ge=1, le=LARGEST_PAGE)
    before: Name | CheckpointRef | CheckpointConfig | None = None
    metadata: dict[str, Any] | None = None
    checkpoint: CheckpointRef = CheckpointRef()
    select: Items[str] = []

    @property
    def before_id(self) -> str | None:
        if isinstance(self.before, CheckpointConfig):
            return self.before.configurable.checkpoint_id
        return self.before.checkpoint_id if isinstance(self.before, CheckpointRef) else self.before


class StateUpdate(Body):
    values: Any = None
    as_node: str | None = None
    checkpoint: CheckpointRef = Field(default=CheckpointRef(), description="An earlier one forks.")
    checkpoint_id: Name | None = None


class SendTo(Body):
    node: str
    input: Any = None


class RunCommand(Body):
    resume: Any = None
    update: Any = None
    goto: Annotated[Items[str | SendTo], BeforeValidator(_listed)] = []

    @property
    def targets(self) -> list[str | Send]:
        return [
            each if isinstance(each, str) else Send(each.node, each.input) for each in self.goto
        ]

    @property
    def is_answer(self) -> bool:
        """`resume: null` alone is an answer. Beside an update or a goto, null means "unset"."""
        is_alone = "resume" in self.model_fields_set and self.update is None and not self.goto
        return self.resume is not None or is_alone


class RunConfig(Body):
    configurable: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    tags: Items[str] = []
    run_name: str | None = None
    recursion_limit: int | None = Field(default=None, ge=1, le=10**9)
    max_concurrency: int | None = Field(default=None, ge=1, le=10**6)

    @model_validator(mode="after")
    def _refuse_internal_keys(self) -> Self:
        for key in self.configurable:
            if key.startswith(RESERVED_CONFIG):
                raise ValueError(f"configurable.{key} is set by the server")
        return self


class RunSettings(Body):
    """What a run and a cron have in common."""

    input: Any = None
    config: RunConfig = RunConfig()
    context: Any = None
    metadata: dict[str, Any] = {}
    interrupt_before: Gates = None
    interrupt_after: Gates = None
    multitask_strategy: Literal["enqueue", "reject", "interrupt", "rollback"] = "enqueue"
    stream_subgraphs: bool = False
    stream_resumable: bool = False
    webhook: str | None = Field(default=None, description="Gets a POST when the run has finished.")
    durability: Literal["sync", "async", "exit"] = Field(
        default="sync", description="Runs are always at least this durable: each step is stored."
    )
    checkpoint_during: bool = True


class RunCreate(RunSettings):
    assistant_id: str = Field(description="A graph's name, or its assistant id.")
    command: RunCommand = RunCommand()
    checkpoint: CheckpointRef = Field(default=CheckpointRef(), description="An earlier one forks.")
    checkpoint_id: Name | None = None
    repeat_effects: bool = Field(
        default=False, description="Send again what an edit, fork or rollback went back over."
    )
    if_not_exists: Literal["reject", "create"] = "reject"
    after_seconds: float = Field(default=0, ge=0, le=366 * 86400)
    on_disconnect: Literal["continue", "cancel"] = "continue"
    stream_mode: Annotated[Items[StreamMode], BeforeValidator(_listed)] = ["values"]
    strict_resume: bool = Field(default=True, description="Resuming is always strict.")
    langsmith_tracer: Any = Field(default=None, description="A tracing hint, which is dropped.")

    @model_validator(mode="after")
    def _input_or_command(self) -> Self:
        command = self.command
        if self.input is not None and (command.is_answer or command.update or command.goto):
            raise ValueError("send either input or a command, not both")
        if self.checkpoint.checkpoint_ns and not self.checkpoint.checkpoint_id:
            raise ValueError("checkpoint.checkpoint_ns needs a checkpoint_id")
        return self


class StatelessRun(RunCreate):
    on_completion: Literal["delete", "keep"] = "delete"
    assistantId: str | None = Field(default=None, description="The JavaScript SDK's batch adds it.")

    @model_validator(mode="after")
    def _one_assistant(self) -> Self:
        if self.assistantId not in (None, self.assistant_id):
            raise ValueError("assistantId must equal assistant_id")
        return self


class BulkCancel(Body):
    thread_id: Name | None = None
    run_ids: Items[Annotated[uuid.UUID, Field(strict=False)]] = Field(
        default=[], max_length=LARGEST_PAGE
    )
    status: Literal["pending", "running", "all"] | None = None

    @model_validator(mode="after")
    def _ids_or_status(self) -> Self:
        if bool(self.run_ids) == bool(self.status) or (self.run_ids and not self.thread_id):
            raise ValueError("send either thread_id with run_ids, or status")
        return self
