"""The logged-in user as a `Principal` or an `Operator`, which the operations take."""

from typing import cast

from django.contrib.auth.models import User
from django.http import HttpRequest

from consistency.operations.decide import Operator
from consistency.records.principal import Principal, Scope


def principal_of(request: HttpRequest, client: int) -> Principal:
    """Has no scope to answer questions. The user's id stops them approving their own run."""
    user = cast(User, request.user)
    return Principal(client, user.username, [Scope.RUN], user.id)


def operator_of(request: HttpRequest) -> Operator:
    user = cast(User, request.user)
    return Operator(user.id, user.username, set(user.groups.values_list("name", flat=True)))
