"""What a key without the `read` scope is not told, also in the reply to its own change."""

import json
from typing import Any

from django.http import HttpResponse

from portal.api.responses import respond

# Ids, statuses and times. Any other field is emptied, so a new one is withheld until it is listed.
TOLD = {
    *("thread_id", "run_id", "assistant_id", "graph_id", "cron_id", "last_run_id", "checkpoint"),
    *("status", "multitask_strategy", "cancel_reason", "version", "enabled", "pruned_count"),
    *("created_at", "updated_at", "state_updated_at", "next_run_date", "end_time", "now"),
    *("name", "schedule", "timezone", "on_run_completed"),
}
RESULT_NEEDS_READ = (
    "A run's result and events hold its thread's state. So a key without the `read` scope can "
    "wait, stream or name a webhook only for a stateless run, or for the first run of a new "
    "thread, with no delay. Give the key that scope, or start the run without these."
)


def without_content(response: HttpResponse) -> HttpResponse:
    if response.status_code != 200:
        return response
    data = json.loads(response.content)
    told = list(map(_told, data)) if isinstance(data, list) else _told(data)
    headers = {name: value for name, value in response.items() if name != "Content-Length"}
    return respond(told, headers=headers)


def _told(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value if name in TOLD else {} if isinstance(value, dict) else None
        for name, value in fields.items()
    }
