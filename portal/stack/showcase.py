"""Gives a new demo something on every page, by running the bundled agents."""

import uuid
from typing import Any

import httpx

from consistency.base.connections import postgres
from consistency.engine.attempt import RunAttempt
from consistency.operations.runs.accept import accept_run
from consistency.queue.claims import claim_runs
from consistency.records.principal import Principal
from consistency.records.runs.rows import NewRun
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.rows import create_thread
from portal.deployment import Deployment

GUEST = "guest@example.com"


def document(title: str, **fields: str) -> dict[str, str]:
    return {"title": title, "text": f"A demo document: {title}.", "recipient": GUEST, **fields}


def chat_document(title: str) -> dict[str, str]:
    return document(title, output_channel="chat", recipient="#front-desk")


# A graph, its input, and the fault that the sandbox provider simulates during the run.
SCENES: list[tuple[str, dict[str, Any], dict[str, Any] | None]] = [
    ("documents", document("Opening hours"), None),
    ("documents", chat_document("Lift repairs"), {"path": "/chat", "lose_replies": 1}),
    ("documents", chat_document("Fire drill"), {"path": "/chat", "refuse": 1}),
    ("writing", {"topic": "A late checkout", "recipient": GUEST}, None),
    ("support", {"messages": [["user", f"Send our hotels in Lisbon to {GUEST}"]]}, None),
]
OLD_DOCUMENTS = [document(title) for title in ("House rules", "Breakfast menu", "Parking")]


class NotOurs(Exception):
    """Someone else's run was first in line, and must not be given to the old code."""


def play_scenes(url: str, api_key: str, sandbox_url: str) -> None:
    headers = {"x-api-key": api_key}
    with httpx.Client(base_url=url, headers=headers, timeout=300, trust_env=False) as api:
        for graph, given, fault in SCENES:
            if fault:
                httpx.post(f"{sandbox_url}/faults", json=fault, trust_env=False).raise_for_status()
            thread = api.post("/threads", json={}).raise_for_status().json()["thread_id"]
            run = {"assistant_id": graph, "input": given}
            api.post(f"/threads/{thread}/runs/wait", json=run).raise_for_status()


async def run_on_old_code(old: Deployment, client: int, given: dict[str, str]) -> None:
    """Execute one run in this process, as a worker of an earlier deploy would have."""
    thread_id, spec = str(uuid.uuid4()), RunSpec(input=given)
    await old.stamp(thread_id, spec)
    new = NewRun(old.name, spec, delay=-1)  # Due before the transaction began, so claimed first.
    # In one transaction, so that no worker with today's code can take the run first.
    async with postgres.transaction():
        await create_thread(client, thread_id, {}, exist_ok=False)
        run = await accept_run(Principal(client, "demo"), thread_id, new)
        claims = [each async for each in claim_runs(uuid.uuid4(), {old.name: old}, 1)]
        if [each.id for each in claims] != [run.id]:
            raise NotOurs
    await RunAttempt(claims[0], old).run()
