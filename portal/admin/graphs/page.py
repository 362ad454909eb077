"""One graph: its picture, its schemas, its nodes' figures, and the form that starts a run."""

import uuid
from typing import Any

from django import forms
from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from langgraph.graph import START

from consistency.base.connections import postgres
from consistency.base.connections.loops import run_sync
from consistency.base.errors import Refused
from consistency.base.graph import Graph
from consistency.base.values.errors import UnstorableValue
from consistency.models import Client, Thread
from consistency.records.audit import log
from consistency.records.graph_schemas import GraphSchema
from consistency.records.runs.rows import RunRow
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.rows import create_thread
from consistency.schemas.annotations import members_of
from consistency.versions.types import type_name
from portal.admin.acting import principal_of
from portal.admin.fields.typed import ABSENT, fields_for, filled_in, read_json
from portal.admin.graphs.listing import graph_rows
from portal.admin.graphs.node_figures import figures_of
from portal.admin.graphs.picture import picture_of
from portal.admin.pages import render_page, require
from portal.api.drawings import schemas_of
from portal.deployment import Deployment, deployments
from portal.masking import Mask
from portal.protocol import bodies
from portal.submission.limits import TooManyRequests
from portal.submission.runs import accept_prepared, prepare_run

START_RUNS = "consistency.add_run"
JSON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}


class StartForm(forms.Form):
    """Cleans to a client, the id of a new thread, and an input."""

    client = forms.ModelChoiceField(Client.objects.order_by("name"), empty_label=None)
    # Chosen when the form is shown, so that submitting the form twice starts only one run.
    thread_id = forms.UUIDField(initial=uuid.uuid4, widget=forms.HiddenInput)
    whole = forms.CharField(required=False, widget=forms.Textarea({"rows": 4}))

    def __init__(self, schema: Any, mask: Mask, data: Any = None) -> None:
        super().__init__(data)
        fields = [each for each in fields_for(ABSENT, schema) if each.path]
        self.typed = {f"input-{number}": field for number, field in enumerate(fields)}
        self.fields.update(self.typed)
        for field in fields:
            if not mask.names.isdisjoint(field.path):
                field.widget = forms.PasswordInput({"autocomplete": "off"}, render_value=True)

    @property
    def input_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in self.typed]

    def clean(self) -> dict[str, Any]:
        given = self.cleaned_data
        if self.errors:
            return given
        filled = [(f.path, given[n]) for n, f in self.typed.items() if given[n] is not ABSENT]
        if filled and given["whole"]:
            raise forms.ValidationError("Fill in the fields or type the input, not both.")
        graph_input = read_json(given["whole"]) if given["whole"] else filled_in({}, filled)
        if graph_input is None:
            raise forms.ValidationError("A new thread needs an input. It cannot be null.")
        return given | {"input": graph_input}


def graph_page(request: HttpRequest, name: str) -> HttpResponse:
    if name not in deployments():
        raise Http404
    deployment = deployments()[name]
    described = run_sync(_describe(deployment))
    schema, mask = described.get("form_schema"), Mask(deployment.options.secret_fields)
    form = StartForm(schema, mask)
    if request.method == "POST":
        require(request, START_RUNS)
        form = StartForm(schema, mask, request.POST)
        try:
            if form.is_valid():
                return _start(request, name, form.cleaned_data)
        except (Refused, TooManyRequests, UnstorableValue) as refusal:
            form.add_error(None, str(refusal))
    runs, nodes = figures_of(name, described.get("nodes", []))
    return render_page(
        request,
        "graph",
        f"Graph {name}",
        status=422 if form.errors else 200,
        row=graph_rows([name])[0],
        described=described,
        form=form,
        runs=runs,
        nodes=nodes,
    )


async def _describe(deployment: Deployment) -> dict[str, Any]:
    try:
        async with deployment.for_reading("", RunSpec()) as graph:
            schema = deployment.schema_of(graph)
            schemas = schemas_of(deployment.name, graph)
            return schemas | {
                "form_schema": schemas["input_schema"] or _plain_schema(graph, schema),
                "schema": schema,
                "fields": [
                    (name, type_name(field["type"]), _short(field["reducer"] or ""))
                    for name, field in schema.description["fields"].items()
                ],
                "nodes": [name for name in graph.nodes if name != START],
                "picture": await picture_of(graph, schema.id),
            }
    except postgres.DatabaseDown:
        raise
    except Exception as error:  # A factory may need a setting that only a run gives it.
        return {"fault": type(error).__name__}


def _plain_schema(graph: Graph, schema: GraphSchema) -> dict[str, Any]:
    """For inputs that Pydantic cannot describe, such as `typing.TypedDict` before Python 3.12."""
    fields = schema.description["fields"]
    taken = getattr(getattr(graph, "builder", None), "input_schema", None)
    names = [name for name in members_of(taken) if name in fields] if taken else []
    kinds = {name: JSON_TYPES.get(type_name(fields[name]["type"])) for name in names}
    return {"properties": {name: {"type": kind} for name, kind in kinds.items()}}


def _short(dotted: str) -> str:
    return dotted.rpartition(".")[2].lstrip("_")


def _start(request: HttpRequest, name: str, given: dict[str, Any]) -> HttpResponse:
    principal, thread_id = principal_of(request, given["client"].id), str(given["thread_id"])
    body = bodies.RunCreate(assistant_id=name, input=given["input"])
    body.stream_mode = ["updates", "messages-tuple", "custom"]  # For the page's live output.

    async def start() -> RunRow:
        new = await prepare_run(principal, thread_id, body)
        async with postgres.transaction():
            await create_thread(principal.client, thread_id, {})
            run = await accept_prepared(principal, thread_id, body, new)
            subject = f"run {run.run_id}"
            await log.record(principal.name, "run.started", subject, thread=run.thread, graph=name)
            return run

    made = Thread.objects.filter(client=principal.client, thread_id=thread_id)
    if thread := made.values_list("id", flat=True).first():
        messages.warning(request, "This form had already started a run. No second one was started.")
    else:
        thread = run_sync(start()).thread
        messages.success(request, f"Started a run of {name} on the new thread {thread_id}.")
    if request.user.has_perm("consistency.view_thread"):
        return redirect("admin:consistency_thread_change", thread)
    return redirect(request.path)
