"""Searching and counting a million runs without reading them all."""

import contextlib
import json
import re
import uuid
from functools import cached_property
from typing import Any

from django.core.paginator import Paginator
from django.db.models import Q, QuerySet

from consistency.base.encrypted_columns import forms_of_terms
from consistency.base.values.jsoninput import from_json
from consistency.models import Run, Thread
from portal.deployment import deployments
from portal.masking import secret_names

MOST_COUNTED = 10_000
MOST_THREADS = 200
ID_PREFIX = re.compile(r"[0-9a-f]{4,32}")
PAIR = re.compile(r"([^=:]+?)\s*[=:]\s*(.*)", re.DOTALL)
# Always true. Each half has a partial index, which Postgres uses only if the query names it.
OPEN_OR_FINISHED = Q(finished_at__isnull=True) | Q(finished_at__isnull=False)


class CappedPaginator(Paginator):  # type: ignore[type-arg]
    most = MOST_COUNTED

    @cached_property
    def count(self) -> int:
        rows: Any = self.object_list
        return int(rows.order_by()[: self.most].count())


def matching(runs: QuerySet[Run], text: str) -> QuerySet[Run]:
    """By the start of a run's or a thread's id, or by `name=value` in the run's metadata."""
    threads = Thread.objects.filter(thread_id__startswith=text).order_by("thread_id")
    matches = [Q(thread__in=list(threads.values_list("id", flat=True)[:MOST_THREADS]))]
    if ID_PREFIX.fullmatch(digits := text.lower().replace("-", "")):
        matches.append(Q(run_id__range=[uuid.UUID(digits.ljust(32, fill)) for fill in "0f"]))
    if pair := PAIR.fullmatch(text):
        matches.append(_with_metadata(pair[1].strip("\"'"), pair[2]))
    # One unsorted query for each index. With ORDER BY, Postgres would scan the table instead.
    found = (runs.filter(match).order_by().values_list("id", flat=True) for match in matches)
    keys = {key for each in found for key in each[: MOST_COUNTED + 1]}
    return runs.filter(Q(*matches, _connector=Q.OR) if len(keys) > MOST_COUNTED else Q(id__in=keys))


def _with_metadata(name: str, typed: str) -> Q:
    """`order=42` finds the number and the text."""
    values: list[Any] = [typed.strip("\"'")]
    with contextlib.suppress(ValueError):
        if isinstance(value := from_json(typed.encode()), int | float | None):
            values.append(value)
    forms = [json.loads(form) for v in values for form in forms_of_terms(json.dumps({name: v}))]
    holds = Q(*(Q(searchable_metadata__contains=form) for form in forms), _connector=Q.OR)
    # A search would confirm a guess at a secret.
    with_secrets = [graph for graph in deployments() if name in secret_names(graph)]
    return holds & ~Q(searchable_metadata={}) & ~Q(graph_id__in=with_secrets)
