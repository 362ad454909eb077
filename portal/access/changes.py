"""Recording changes to accounts, keys and settings in the audit log."""

from typing import Any
from urllib.parse import urlsplit

from django.db.models import Model

from consistency.records.audit import log

LEFT_OUT = {"id", "password", "last_login", "digest", "form_token", "secret", "url"}
LEFT_OUT |= {"created_at", "last_used_at"}
# A cron's payload and metadata may hold the client's secrets.
LEFT_OUT |= {"payload", "searchable_metadata"}
NOUNS = {"apikey": "key"}


def snapshot(row: Model) -> dict[str, Any]:
    """The row's stored fields, without secrets. Related rows appear by name."""
    row = type(row)._default_manager.get(pk=row.pk)
    fields = {}
    for field in row._meta.concrete_fields:
        if field.name not in LEFT_OUT:
            value = getattr(row, field.name)
            fields[field.name] = str(value) if isinstance(value, Model) else value
    if hasattr(row, "url"):
        fields["host"] = urlsplit(row.url).hostname
    for relation in row._meta.many_to_many:
        fields[relation.name] = sorted(map(str, getattr(row, relation.name).select_related()))
    return fields


def record_change(by: str, verb: str, row: Model, **detail: Any) -> None:
    """Call this inside the `atomic` block that makes the change."""
    model = str(row._meta.model_name)
    noun = NOUNS.get(model, model)
    log.record_with_orm(by, f"{noun}.{verb}", f"{noun} {getattr(row, 'prefix', row)}", **detail)


def record_creation(by: str, row: Model) -> None:
    record_change(by, "created", row, after=snapshot(row))
