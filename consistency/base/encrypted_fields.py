"""Model fields for encrypted columns. `interlock reencrypt` rewrites every such column."""

import json
from typing import Any

from django.db import models

from consistency.base import encrypted_columns


class Sealed:
    def resealed(self, stored: str) -> str:
        """The column's text, encrypted with the current key, or plain if there is none."""
        raise NotImplementedError

    def deconstruct(self) -> Any:
        """Database migrations see the plain field, since the column type is the same."""
        field: Any = super()
        name, _, args, kwargs = field.deconstruct()
        return name, f"django.db.models.{field.get_internal_type()}", args, kwargs


class SealedTextField(Sealed, models.TextField):  # type: ignore[type-arg]
    """The ORM reads and writes the plain text."""

    def from_db_value(self, stored: str | None, *_: Any) -> str | None:
        return stored and encrypted_columns.unseal_text(stored)

    def get_prep_value(self, value: Any) -> Any:
        text = super().get_prep_value(value)
        return text and encrypted_columns.seal_text(text)

    def resealed(self, stored: str) -> str:
        return encrypted_columns.seal_text(encrypted_columns.unseal_text(stored))


class SealedDocumentField(Sealed, models.JSONField):
    """Written with `seal_document`."""

    def resealed(self, stored: str) -> str:
        return encrypted_columns.seal_document(encrypted_columns.unseal_document(stored))


class SealedTermsField(Sealed, models.JSONField):
    """Written with `seal_terms`, and searched with `forms_of_terms`."""

    def resealed(self, stored: str) -> str:
        sealed = encrypted_columns.seal_terms(encrypted_columns.unseal_terms(stored))
        # Compare the parsed values, since Postgres reformats JSON.
        return stored if json.loads(sealed) == json.loads(stored) else sealed
