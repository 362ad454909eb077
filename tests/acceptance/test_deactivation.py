"""What stops when a user is deactivated, and what stays stopped when they come back."""

import uuid

import pytest
from websockets.exceptions import ConnectionClosed

from tests.acceptance.forms import OpenForm
from tests.resources.users import User
from tests.security.test_who_may import listen
from tests.support.browser import Operator, text_of
from tests.support.waiting import wait_for

INBOX = "/admin/inbox/"


@pytest.fixture
def person(pauses):
    person = Operator.in_groups(pauses, name := f"user-{uuid.uuid4()}", "Operator")
    ((person.id,),) = pauses.sql("SELECT id FROM auth_user WHERE username = %s", name)
    person.name, person.page = name, f"/admin/auth/user/{person.id}/change/"
    return person


def is_logged_in(person):
    return person.http.get(INBOX).url.path == INBOX


@pytest.mark.parametrize("switch", ["is_active", "is_staff"])
def test_reactivating_a_user_revives_no_session(pauses, operator, person, switch):
    form = OpenForm(operator, person.page)
    form.save(first_name="Ann")
    assert is_logged_in(person)

    form.save(**{switch: None})
    form.save(**{switch: "on"})

    assert not is_logged_in(person)
    person.post("/admin/login/", username=person.name, password="password")
    assert is_logged_in(person)
    assert is_logged_in(operator)


def test_brief_deactivation_by_sql_ends_the_session_and_its_socket(pauses, person):
    switch = "UPDATE auth_user SET is_active = {} WHERE id = " + str(person.id)
    with listen(pauses, person.http, "inbox") as socket:
        pauses.sql(f"{switch.format('false')}; {switch.format('true')}")

        with pytest.raises(ConnectionClosed):
            while True:
                socket.recv(10)
    assert not is_logged_in(person)


def test_deactivated_owners_key_stops_in_requests_streams_and_crons(pauses, operator, person):
    owned = User(pauses, str(uuid.uuid4()))
    other, thread = owned.with_scopes("read"), owned.new_thread()
    pauses.sql("UPDATE portal_apikey SET owner_id = %s WHERE id = %s", person.id, owned.key_id)
    owned.crons.create_for_thread(thread, "plain", schedule="0 0 1 1 *", input={"done": []})
    form = OpenForm(operator, person.page)

    with owned.raw.stream("GET", f"/threads/{thread}/stream") as stream:
        form.save(is_active=None)
        assert owned.raw.get(f"/threads/{thread}").status_code == 401
        # An open stream would send a keep-alive next.
        assert "KeyRevoked" in next(
            each for each in stream.iter_lines() if each.startswith(("data", ":"))
        )
    pauses.sql("UPDATE portal_cron SET next_run_date = now() WHERE key_id = %s", owned.key_id)
    wait_for(lambda: not other.crons.search()[0]["enabled"], what="the cron is switched off")
    assert other.runs.list(thread) == []
    assert "owner deactivated" in operator.read(f"/admin/portal/apikey/?q={owned.name}")
    assert f"{owned.name} 1 " in operator.read(f"/admin/consistency/client/?q={owned.name}")

    form.save(is_active="on")
    assert owned.raw.get(f"/threads/{thread}").status_code == 200


def test_owner_cannot_be_deleted_and_a_deactivated_user_gets_no_key(pauses, operator, person):
    owned, spare = (User(pauses, str(uuid.uuid4())) for _ in range(2))
    pauses.sql("UPDATE portal_apikey SET owner_id = %s WHERE id = %s", person.id, owned.key_id)
    OpenForm(operator, person.page).save(is_active=None)

    deleting = operator.post(f"/admin/auth/user/{person.id}/delete/", post="yes")
    giving = OpenForm(operator, f"/admin/portal/apikey/{spare.key_id}/change/").save(
        owner=person.id
    )

    assert "Cannot delete user" in text_of(deleting)
    assert owned.raw.post("/threads").status_code == 401
    assert "is deactivated, so the key would not work" in text_of(giving)
    assert spare.raw.post("/threads").status_code == 200
