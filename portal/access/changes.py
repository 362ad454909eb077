"""Recording changes to accounts, keys and settings in the audit log."""

from typing import Any
from urllib.parse import urlsplit

from django.db.models import Model

from consistency.records.audit import log

LEFT_OUT = {"id", "password", "last_login", "digest", "form_token", "secret", "url", "created_at"}
LEFT_OUT |= {"last_used_at"}
# What a client asked a cron to run may hold its secrets.
LEFT_OUT |= {"payload", "searchable_metadata"}
NOUNS = {"apikey": "key"}


def snapshot(row: Model) -> dict[str, Any]:
    """Its fields as stored, with related rows by name, and no secrets."""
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
    """Call it inside the change's `atomic` block."""
    model = str(row._meta.model_name)
    noun = NOUNS.get(model, model)
    log.record_with_orm(by, f"{noun}.{verb}", f"{noun} {getattr(row, 'prefix', row)}", **detail)


def record_creation(by: str, row: Model) -> None:
    record_change(by, "created", row, after=snapshot(row))
