"""A cron's input stays in the shape in which it was given, and each firing migrates it."""

import asyncio
import uuid

import pytest

from consistency import versioned
from consistency.versions.survey import needs
from portal.access.keys import principal_of_key
from portal.management.state.checking import crons_by_schema
from portal.schedules import crons, firing
from portal.schedules.timing import Timing
from tests.support.holds import sql
from tests.versions.deploys import Thread, graph_of, state
from tests.versions.test_migrating import LIST, TO_CENTS
from tests.versions.test_old_decisions import TIMES_100

pytestmark = pytest.mark.usefixtures("database")


def new_key(client):
    insert = """INSERT INTO portal_apikey (client_id, name, prefix, digest, scopes)
        VALUES (%s, '', '', %s, '{run}') RETURNING id"""
    return sql(insert, client, uuid.uuid4().hex)[0].id


def paying(field):
    return graph_of(state(**{field: int}, paid=LIST), {"pay": lambda s: {"paid": [s[field]]}})


@pytest.mark.parametrize("is_from_first_release", [False, True])
@pytest.mark.parametrize(("field", "change"), [("amount", TIMES_100), ("cents", TO_CENTS)])
async def test_input_is_migrated_until_it_is_set_again(
    monkeypatch, field, change, is_from_first_release
):
    thread = Thread(paying("amount"))
    monkeypatch.setattr("portal.deployment.deployments", lambda: {thread.name: thread.deployment})
    monkeypatch.setattr("portal.submission.runs.deployments", dict)
    access, cron_id = await principal_of_key(new_key(thread.row.client_id)), uuid.uuid4()
    payload = {"assistant_id": thread.name, "input": {"amount": 5}}
    await crons.create_cron(
        access, cron_id, "thread", Timing("@daily", "UTC", None, True), payload, None
    )
    if is_from_first_release:
        sql("UPDATE portal_cron SET shape_id = NULL WHERE cron_id = %s", cron_id)
        await crons.pin_schemas()
    thread.deploy(versioned(paying(field), {1: change}))
    (need,) = await needs(thread.deployment, await asyncio.to_thread(crons_by_schema))
    assert need.counts["crons"] == 1

    for changes in ({}, {"metadata": {"team": "a"}}, {"input": {field: 700}}):
        await crons.update_cron(access, cron_id, {}, changes)
        await firing.fire(await crons.find_cron(access, cron_id))
        await thread.work()

    assert (await thread.values())["paid"] == [500, 500, 700]
