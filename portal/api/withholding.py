"""Removing content from the replies to a key that lacks the `read` scope."""

import json
from typing import Any

from django.http import HttpResponse

from portal.api.responses import respond

# Ids, statuses and times. Any other field is emptied, so a new field is hidden by default.
PUBLIC_FIELDS = {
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
    redacted = list(map(_redacted, data)) if isinstance(data, list) else _redacted(data)
    headers = {name: value for name, value in response.items() if name != "Content-Length"}
    return respond(redacted, headers=headers)


def _redacted(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value if name in PUBLIC_FIELDS else {} if isinstance(value, dict) else None
        for name, value in fields.items()
    }
