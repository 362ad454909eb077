"""Creating, changing and deleting assistants. Each change is a new version."""

from typing import Any

from django.db.models.functions import Now

from consistency.base import payloads
from consistency.base.connections import orm
from consistency.base.errors import Conflict, NotFound
from consistency.models import Thread
from consistency.operations.threads.erasing import erase_thread
from consistency.records.principal import Principal, Scope
from consistency.records.threads.orm_request_keys import reserve_with_orm
from consistency.records.threads.request_keys import RequestKey
from portal.assistants.models import Assistant, AssistantVersion
from portal.assistants.rows import AssistantRow, canonical_id, not_found
from portal.deployment import default_graphs, find_deployment
from portal.searching import searchable


@orm.atomic
def create_assistant(
    principal: Principal,
    assistant_id: str,
    fields: dict[str, Any],
    *,
    exist_ok: bool,
    key: RequestKey | None,
) -> AssistantRow | None:
    """Return None if the assistant exists already, and the request allows that."""
    is_repeat = key and reserve_with_orm(key)
    if assistant_id not in default_graphs():
        assistant, is_new = Assistant.objects.get_or_create(
            client_id=principal.client, assistant_id=assistant_id, defaults={"version": 1}
        )
        if is_new:
            return AssistantRow.of(assistant, _add_version(assistant, 1, **fields))
    if not (exist_ok or is_repeat):
        raise Conflict(f"Assistant {assistant_id} already exists.")
    return None


@orm.atomic
def update_assistant(principal: Principal, name: str, changes: dict[str, Any]) -> AssistantRow:
    """Metadata is merged. Any other field is replaced."""
    assistant = lock_assistant(principal, name)
    versions = assistant.assistantversion_set
    old = versions.get(version=assistant.version)
    fields = {"graph_id": old.graph_id, "name": old.name, **payloads.load(bytes(old.details))}
    fields |= changes | {"metadata": fields["metadata"] | changes.get("metadata", {})}
    number = versions.only("version").latest("version").version + 1
    return _switch_to(assistant, _add_version(assistant, number, **fields))


@orm.atomic
def use_version(principal: Principal, name: str, version: int) -> AssistantRow:
    assistant = lock_assistant(principal, name)
    if saved := assistant.assistantversion_set.filter(version=version).first():
        return _switch_to(assistant, saved)
    raise NotFound(f"Assistant {name} has no version {version}.")


async def delete_assistant(principal: Principal, name: str, *, with_threads: bool) -> None:
    """Threads are erased first, one by one, so that a request refused midway can be repeated."""
    if with_threads:
        for thread in await _threads_of(principal, name):
            may_steer = principal.may(Scope.STEER)
            await erase_thread(thread, principal.name, may_erase_verdicts=may_steer)
    await orm.atomic(lambda: lock_assistant(principal, name).delete())()


def lock_assistant(principal: Principal, name: str) -> Assistant:
    """Call it in a transaction. A default assistant is refused, since it cannot be changed."""
    assistant_id = canonical_id(name)
    own = Assistant.objects.filter(principal.visible, assistant_id=assistant_id)
    if assistant := own.select_for_update().first():
        return assistant
    if graph_id := default_graphs().get(assistant_id):
        raise Conflict(
            f"The default assistant of {graph_id} cannot be changed or deleted. "
            "Create an assistant of your own."
        )
    raise not_found(name)


@orm.atomic
def _threads_of(principal: Principal, name: str) -> list[int]:
    assistant_id = lock_assistant(principal, name).assistant_id
    threads = Thread.objects.filter(principal.visible, assistant_id=assistant_id)
    return list(threads.values_list("id", flat=True))


def _add_version(
    assistant: Assistant, number: int, graph_id: str, name: str, **details: Any
) -> AssistantVersion:
    return assistant.assistantversion_set.create(
        version=number,
        graph_id=find_deployment(graph_id).name,
        name=name,
        details=payloads.dump(details),
        searchable_metadata=searchable(details["metadata"]),
    )


def _switch_to(assistant: Assistant, saved: AssistantVersion) -> AssistantRow:
    Assistant.objects.filter(id=assistant.id).update(version=saved.version, updated_at=Now())
    assistant.refresh_from_db()
    return AssistantRow.of(assistant, saved)
