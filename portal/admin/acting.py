"""The logged-in user, as the functions behind the pages know their callers."""

from typing import cast

from django.contrib.auth.models import User
from django.http import HttpRequest

from consistency.operations.decide import Operator
from consistency.records.principal import Principal, Scope


def principal_of(request: HttpRequest, client: int) -> Principal:
    """They answer only in the inbox, and cannot approve what they have set going here."""
    user = cast(User, request.user)
    return Principal(client, user.username, [Scope.RUN], user.id)


def operator_of(request: HttpRequest) -> Operator:
    user = cast(User, request.user)
    return Operator(user.id, user.username, set(user.groups.values_list("name", flat=True)))
