"""Who a request or a run acts for, what they may do, and which rows they may see."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from django.db import models

from consistency.base.errors import Forbidden

# The one condition on every lookup of threads, runs, assistants, crons and store items. SQL uses it
# with `Principal.params`. `Principal.visible` is the same condition for the ORM.
VISIBLE = "client_id = %(client)s"


class Scope(models.TextChoices):
    READ = "read", "read: the client's own data"
    RUN = "run", "run: create threads, and start, cancel and retry runs"
    ANSWER = "answer", "answer: answer questions and pass static gates"
    STEER = "steer", "steer: goto, command updates, state edits and lifting a static gate"
    METRICS = "metrics", "metrics: Prometheus figures about all clients' work"


@dataclass(frozen=True)
class Principal:
    client: int
    # How the audit log names them.
    name: str = ""
    scopes: Collection[str] = ()
    # The operator who is logged in, or who owns the key.
    operator: int | None = None
    key: int | None = None

    @property
    def params(self) -> dict[str, Any]:
        """For a statement that has the condition `VISIBLE`."""
        return {"client": self.client}

    @property
    def visible(self) -> models.Q:
        """`VISIBLE` for the ORM, as in `Cron.objects.filter(principal.visible)`."""
        return models.Q(client=self.client)

    def may(self, scope: Scope) -> bool:
        return scope in self.scopes

    def require(self, scope: Scope, purpose: str = "This") -> None:
        if not self.may(scope):
            raise Forbidden(f"{purpose} needs a key with the `{scope.value}` scope.")
