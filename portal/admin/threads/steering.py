"""Editing, forking and continuing a thread. Each is refused if the page shown is out of date."""

from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from django import forms
from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.http import require_POST

from consistency.approvals.governance import is_governed
from consistency.base.connections import postgres
from consistency.base.connections.loops import run_sync
from consistency.base.errors import Refused, Stale
from consistency.base.values.errors import UnreadableValue, UnstorableValue
from consistency.models import Thread
from consistency.operations.runs.accept import accept_run, fork_thread, settings_of
from consistency.records.audit import log
from consistency.records.principal import Principal
from consistency.records.runs.rows import NewRun
from consistency.records.runs.spec import Edit
from consistency.records.threads.rows import thread_by_key
from consistency.state.thread_state import revision_of
from consistency.versions.types import fits, type_name
from portal.admin.acting import principal_of
from portal.admin.effects.past import after_checkpoint
from portal.admin.fields.typed import read_json
from portal.admin.pages import keys_in, render_page, require, status_of
from portal.admin.threads.page import STEER, place_in
from portal.admin.threads.state import StateView, state_or_fault
from portal.deployment import deployments, find_deployment
from portal.masking import MASKED, Mask, mask_of
from portal.submission.edits import prepare_edit, wait_for_edit
from portal.text import visible

THREAD_PAGE = "admin:consistency_thread_change"
HAS_CHANGED = "The thread has changed since you opened this page. Look at it again."
JSON_TYPES = {"str", "int", "float", "bool", "None", "list", "dict", "any", "union", "literal"}


class EditForm(forms.Form):
    values = forms.CharField(widget=forms.Textarea({"rows": 6, "spellcheck": "false"}))
    as_node = forms.ChoiceField(required=False)
    comment = forms.CharField(required=False, max_length=2000, widget=forms.Textarea({"rows": 2}))

    def __init__(self, state: StateView, data: Any = None) -> None:
        super().__init__(data)
        self.declared = state.declared
        as_node: Any = self.fields["as_node"]
        as_node.choices = [("", "The node that ran last"), *((name, name) for name in state.nodes)]

    def clean_values(self) -> Any:
        if MASKED in (typed := self.cleaned_data["values"]):
            raise forms.ValidationError("That would replace a secret with its mask. Leave it out.")
        values = read_json(typed)
        # LangGraph checks no types in a `TypedDict`. A reducer's input may be of any type.
        for name, value in values.items() if isinstance(values, dict) else ():
            field = self.declared.get(name)
            if field and not field["reducer"] and _has_wrong_type(value, field["type"]):
                raise forms.ValidationError(f"{name} must be of type {type_name(field['type'])}.")
        return values


def _has_wrong_type(value: Any, described: dict[str, Any]) -> bool:
    """Only the graph can judge JSON given for a type that JSON lacks, such as a model or a date."""

    def is_plain(each: dict[str, Any]) -> bool:
        has_enum = any(isinstance(constant, dict) for constant in each.get("values", ()))
        return (
            each["type"] in JSON_TYPES and not has_enum and all(map(is_plain, each.get("args", ())))
        )

    return is_plain(described) and not fits(value, described, {})


def edit_page(request: HttpRequest, key: int) -> HttpResponse:
    thread, mask = _thread(key)
    state = state_or_fault(thread, mask)
    form = EditForm(state, request.POST if request.method == "POST" else None)
    refusal, status = "", 422 if form.errors else 200
    seen = request.POST.get("revision", "") if form.is_bound else state.revision
    if form.is_valid():
        given = form.cleaned_data
        mask.learn(given["values"])
        edit: Edit = {"values": given["values"], "as_node": given["as_node"] or None}
        principal = principal_of(request, thread.client_id)
        refusal, status = _try_change(_edit(principal, key, seen, edit, given["comment"]), mask)
        if not refusal:
            messages.success(request, "The state was changed.")
            return redirect(THREAD_PAGE, key)
    return render_page(
        request,
        "edit_state",
        f"Edit thread {visible(thread.thread_id)}",
        status=status,
        thread=thread,
        state=state,
        form=form,
        # Keep the old revision until a conflict has been reported, or fixing a typo would hide it.
        revision=state.revision if refusal == HAS_CHANGED else seen,
        refusal=refusal,
        has_policies=_has_policies(thread),
    )


def fork_page(request: HttpRequest, key: int) -> HttpResponse:
    thread, mask = _thread(key)
    checkpoint_id, refusal, status = place_in(request)["checkpoint"], "", 200
    if not checkpoint_id:
        raise Http404
    if request.method == "POST":
        principal, seen = principal_of(request, thread.client_id), request.POST.get("revision", "")
        refusal, status = _try_change(
            _fork(principal, key, seen, checkpoint_id, _effects_to_repeat(request)), mask
        )
        if not refusal:
            messages.success(request, "The thread was forked, and runs again from that step.")
            return redirect(THREAD_PAGE, key)
    state = state_or_fault(thread, mask, checkpoint_id)
    return render_page(
        request,
        "fork",
        f"Fork thread {visible(thread.thread_id)}",
        status=status,
        thread=thread,
        state=state,
        mask=mask,
        past=after_checkpoint(key, checkpoint_id) if state.checkpoint_id else None,
        refusal=refusal,
        has_policies=_has_policies(thread),
    )


@require_POST
def continue_thread(request: HttpRequest, key: int) -> HttpResponse:
    """Starts a run on a thread that an edit or a cancel has left between two steps."""
    thread, mask = _thread(key)
    principal, seen = principal_of(request, thread.client_id), request.POST.get("revision", "")
    if refusal := _try_change(_continue(principal, key, seen, _effects_to_repeat(request)), mask)[
        0
    ]:
        messages.error(request, f"The thread was not continued. {refusal}")
    else:
        messages.success(request, "The thread goes on from where it had stopped.")
    return redirect(THREAD_PAGE, key)


def _thread(key: int) -> tuple[Thread, Mask]:
    thread = get_object_or_404(Thread, id=key)
    return thread, run_sync(mask_of(key, thread.graph_id))


def _effects_to_repeat(request: HttpRequest) -> list[int]:
    """The effects that the operator has chosen to have sent again."""
    if effects := keys_in(request.POST.getlist("repeat")):
        require(request, STEER)
    return effects


def _has_policies(thread: Thread) -> bool:
    """Only decides whether to show the form. The operations enforce policies themselves."""
    deployment = deployments().get(thread.graph_id)
    return bool(deployment and deployment.has_policy) or run_sync(is_governed(thread.graph_id))


def _try_change(change: Coroutine[Any, Any, None], mask: Mask) -> tuple[str, int]:
    """Runs the change. Returns the reason for a refusal, or "", and the page's HTTP status."""
    try:
        run_sync(change)
    except Stale:
        return HAS_CHANGED, 409
    except (Refused, UnreadableValue, UnstorableValue) as error:
        return mask.text(str(error)), status_of(error)
    return "", 200


async def _edit(principal: Principal, key: int, seen: str, edit: Edit, comment: str) -> None:
    thread = await thread_by_key(key)
    spec = replace(await settings_of(thread), edit=edit)
    new = await prepare_edit(find_deployment(thread.graph_id).name, thread.thread_id, spec)
    # The log outlives the thread, so it gets the names of the fields and not their values.
    fields = list(edit["values"]) if isinstance(edit["values"], dict) else []
    async with postgres.transaction():
        run = await accept_run(principal, thread.thread_id, new, if_match=[seen])
        detail = {"fields": fields, "as_node": edit["as_node"], "comment": comment}
        subject = f"run {run.run_id}"
        await log.record(principal.name, "thread.edit_requested", subject, thread=key, **detail)
    await wait_for_edit(run)


async def _fork(
    principal: Principal, key: int, seen: str, checkpoint_id: str, repeat: list[int]
) -> None:
    async with postgres.transaction():
        thread = await thread_by_key(key, lock=True)
        # The operator agreed to the effects that the page listed, and there may be more by now.
        if await revision_of(key) != seen:
            raise Stale
        has_policy = find_deployment(thread.graph_id).has_policy
        await fork_thread(
            principal, thread, checkpoint_id, has_policy=has_policy, repeat_effects=repeat
        )


async def _continue(principal: Principal, key: int, seen: str, repeat: list[int]) -> None:
    thread = await thread_by_key(key)
    deployment, spec = find_deployment(thread.graph_id), await settings_of(thread)
    spec.repeat_effects = repeat or False
    new = NewRun(deployment.name, spec, strategy="reject", has_policy=deployment.has_policy)
    async with postgres.transaction():
        run = await accept_run(principal, thread.thread_id, new, if_match=[seen])
        await log.record(principal.name, "thread.continued", f"run {run.run_id}", thread=key)
