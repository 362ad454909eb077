"""An operator as a caller of the functions behind the API."""

from typing import cast

from django.contrib.auth.models import User
from django.http import HttpRequest

from portal.access.keys import Access
from portal.access.models import Scope

NO_KEY = 0


def access_of(request: HttpRequest, client: int) -> Access:
    """They answer only in the inbox, and cannot approve what they have set going here."""
    user = cast(User, request.user)
    return Access(client, user.username, [Scope.RUN], user.id, NO_KEY)
