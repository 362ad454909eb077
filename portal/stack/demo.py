"""Leaves one booking waiting in the inbox, the way any API client would."""

import httpx

from portal.stack.data_dir import DataDir
from portal.stack.output import say

GRAPH = "booking"
INPUT = {"city": "Lisbon", "nights": 2, "guest": "Demo guest"}


def leave_booking(url: str, api_key: str, data_dir: DataDir) -> None:
    """A failure is only printed, since the stack is useful without the demo."""
    headers = {"x-api-key": api_key}
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=30, trust_env=False) as api:
            earlier = data_dir.read("demo.json").get("thread_id")
            # A busy thread was cut short when `up` last stopped, and will still reach the inbox.
            if earlier and _status(api, earlier) in ("interrupted", "busy"):
                return
            thread_id = api.post("/threads", json={}).raise_for_status().json()["thread_id"]
            # Saved before the run starts, so that a crash cannot lead to a second booking.
            data_dir.write("demo.json", {"thread_id": thread_id})
            run = {"assistant_id": GRAPH, "input": INPUT}
            reply = api.post(f"/threads/{thread_id}/runs/wait", json=run)
            if _status(api, thread_id) != "interrupted":
                say(f"The demo booking did not reach the inbox: {reply.text[:300]}")
    except httpx.HTTPError as error:
        say(f"The demo booking could not be made: {error}")


def _status(api: httpx.Client, thread_id: str) -> str | None:
    reply = api.get(f"/threads/{thread_id}")
    if reply.status_code == httpx.codes.NOT_FOUND:
        return None
    return str(reply.raise_for_status().json()["status"])
