"""The page of one thread: what it waits for, its state and its timeline."""

from typing import Any

from django import forms
from django.contrib import messages
from django.core.exceptions import BadRequest
from django.db.models.functions import Now
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from consistency.base.connections.loops import run_sync
from consistency.models import Run, Thread
from portal.admin.effects.past import gone_back_over
from portal.admin.pages import keys_in, render_page
from portal.admin.runs.operations import controls_of, operate
from portal.admin.threads.live_output import output_of
from portal.admin.threads.state import MESSAGES, state_or_fault
from portal.admin.threads.timeline import timeline_of
from portal.admin.threads.waiting import waiting_of
from portal.deployment import deployments
from portal.masking import mask_of
from portal.text import visible

MOST_MESSAGES = 1000
STEER = "consistency.change_thread"


class QueryForm(forms.Form):
    checkpoint = forms.CharField(required=False, max_length=100)
    ns = forms.CharField(required=False, max_length=2000)
    before = forms.DateTimeField(required=False)
    messages = forms.IntegerField(required=False, min_value=1, max_value=MOST_MESSAGES)


def thread_page(request: HttpRequest, thread: Thread) -> HttpResponse:
    if request.method == "POST":
        return _operate(request, thread)
    place = place_in(request)
    runs = Run.objects.filter(thread=thread).select_related("thread").defer("order")
    found = runs.annotate(now=Now()).in_bulk(filter(None, [thread.head_run, thread.last_run]))
    head, last = found.get(thread.head_run), found.get(thread.last_run)
    mask = run_sync(mask_of(thread.id, thread.graph_id))
    most = place["messages"] or MESSAGES
    state = state_or_fault(thread, mask, place["checkpoint"], place["ns"], most)
    at = [] if place["checkpoint"] else state.conversation.next_nodes
    waiting = waiting_of(thread, head, last, at, mask)
    timeline, older = timeline_of(
        thread.id,
        place["before"],
        lambda model: request.user.has_perm(f"consistency.view_{model._meta.model_name}"),
    )
    is_running = head is not None and head.status == "running"
    may_continue = bool(at) and waiting.tone == "idle"
    remedy, run = waiting.remedy, head if head and thread.status == "busy" else last
    return render_page(
        request,
        "thread",
        f"Thread {visible(thread.thread_id)}",
        thread=thread,
        mask=mask,
        waiting=waiting,
        remedy=remedy if remedy and request.user.has_perm(remedy.permission) else None,
        state=state,
        conversation=state.conversation,
        more_messages=min(most * 5, MOST_MESSAGES) if most < MOST_MESSAGES else None,
        chosen=place["checkpoint"],
        ns=place["ns"],
        timeline=timeline,
        older=older,
        is_deployed=thread.graph_id in deployments(),
        is_running=is_running,
        may_continue=may_continue,
        called_before=gone_back_over(thread.id) if may_continue else None,
        may_repeat=request.user.has_perm(STEER),
        output=run_sync(output_of(head.run_id, mask)) if head and is_running else [],
        **(controls_of(run) if run else {}),
    )


def place_in(request: HttpRequest) -> dict[str, Any]:
    form = QueryForm(request.GET)
    if not form.is_valid():
        raise BadRequest(f"Cannot read {', '.join(form.errors)} in the address.")
    place = form.cleaned_data
    return place if place["checkpoint"] else place | {"ns": ""}


def _operate(request: HttpRequest, thread: Thread) -> HttpResponse:
    """Acts on the run that the page showed, which may no longer be the thread's latest."""
    runs = Run.objects.filter(thread=thread, id__in=keys_in([request.POST.get("run", "")]))
    operate(request, runs)
    if not runs.exists():
        messages.warning(request, "Nothing was done: the thread has no such run.")
    return redirect(request.path)
