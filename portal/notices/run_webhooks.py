"""The `webhook` of a run. A trigger adds its notice as the run finishes, however that happens."""

import contextlib
from typing import Any

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.encrypted_columns import seal_text
from consistency.base.errors import Forbidden, Invalid
from consistency.base.values.jsonform import to_json_anyway
from consistency.records.runs.rows import RunRow, run_if_exists
from consistency.records.threads.rows import thread_by_key
from portal import reading
from portal.notices import addresses
from portal.notices.errors import NotDelivered
from portal.notices.models import RUN_FINISHED, new_secret
from portal.notices.rows import ClaimedNotice
from portal.protocol.replies import run_json
from portal.protocol.results import result_to_send

FIND = "SELECT is_active, allowed_networks FROM portal_destination WHERE client_id = %(client)s"
CREATE = """
INSERT INTO portal_destination (name, channel, is_active, secret, client_id)
SELECT left('Runs of ' || name, 200), 'runs', true, %(secret)s, id
FROM consistency_client WHERE id = %(client)s ON CONFLICT DO NOTHING
"""
KEEP_BODY = """
UPDATE portal_notice SET body = coalesce(body, %(body)s) WHERE id = %(notice)s RETURNING body
"""


async def admit(client: int, webhook: str) -> None:
    """Refuse a URL that is clearly undeliverable. A host name is checked at each delivery."""
    try:
        host = addresses.parse_url(webhook).host
    except ValueError as error:
        raise Invalid(f"webhook: {error}") from error
    while not (destination := await postgres.fetch_one(FIND, client=client)):
        await postgres.fetch(CREATE, client=client, secret=seal_text(new_secret()))
    if not destination.is_active:
        raise Forbidden("webhook: an admin has switched off this client's run webhooks.")
    with contextlib.suppress(ValueError):  # The host is a name, not an IP address.
        if not addresses.is_allowed(host, destination.allowed_networks):
            raise Invalid(f"webhook: {host} is not a public address, and no admin has allowed it.")


async def url_and_body(notice: ClaimedNotice) -> tuple[str, bytes]:
    run = await run_if_exists(notice.run_key) if notice.run_key else None
    if run is None:
        raise NotDelivered("The run has been deleted.", is_final=True)
    body = notice.body
    if body is None:
        made = payloads.dump(to_json_anyway(await _describe(run)))
        body = (await postgres.fetch_one(KEEP_BODY, notice=notice.id, body=made)).body
    return reading.spec_of(run).webhook, payloads.load(body)


async def _describe(run: RunRow) -> dict[str, Any]:
    """The run as the API shows it, with what waiting for it would have returned."""
    thread_id = (await thread_by_key(run.thread)).thread_id
    result = await result_to_send(run, thread_id) if run.attempt else None
    error = result.get("__error__") if isinstance(result, dict) else None
    return {
        "type": RUN_FINISHED,
        "timestamp": run.finished_at,
        **run_json(run, thread_id),
        "values": None if error else result,
        "error": error,
    }
