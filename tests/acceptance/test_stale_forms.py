"""A form that was opened before someone else's change never undoes that change."""

import os
import pty
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from playwright.sync_api import expect

from tests.acceptance.forms import OpenForm
from tests.resources.users import User
from tests.support.browser import Operator, admin_page, text_of
from tests.support.servers import INTERLOCK
from tests.support.waiting import wait_for

STALE, SAVED = "was changed after you opened this page", "was changed successfully"
BLOCKED = """
SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'
"""
PASSWORD = "a rare passphrase"


def newest(cluster, table):
    return cluster.sql(f"SELECT * FROM {table} ORDER BY id DESC LIMIT 1")[0]


def page_of_newest(cluster, table):
    return f"/admin/{table.replace('_', '/')}/{newest(cluster, table).id}/change/"


def id_of(cluster, table, column, name):
    return str(cluster.sql(f"SELECT id FROM {table} WHERE {column} = %s", name)[0].id)


@pytest.fixture
def person(pauses):
    return Operator.in_groups(pauses, f"user-{uuid.uuid4()}", "Operator")


def test_stale_user_form_gives_nothing_back_and_keeps_what_was_typed(
    pauses, operator, person, browser
):
    path = page_of_newest(pauses, "auth_user")
    with admin_page(browser, pauses, operator) as page:
        page.goto(path)
        page.get_by_label("First name").fill("Ann")
        assert SAVED in text_of(OpenForm(operator, path).save(is_active=None, groups=None))
        page.get_by_role("button", name="Save", exact=True).click()

        notice = page.get_by_role("alert").filter(has_text=STALE)
        expect(notice).to_contain_text("Active: now off")
        expect(notice).to_contain_text("Groups: Operator removed")
        expect(page.get_by_label("First name")).to_have_value("Ann")
        assert newest(pauses, "auth_user").first_name == ""
        page.get_by_role("button", name="Save", exact=True).click()
        expect(page.get_by_text(SAVED)).to_be_visible()

    user = newest(pauses, "auth_user")
    assert (user.first_name, user.is_active) == ("Ann", False)
    assert not pauses.sql("SELECT 1 FROM auth_user_groups WHERE user_id = %s", user.id)


def test_stale_key_form_adds_the_ticked_scope_without_the_removed_one(pauses, operator):
    User(pauses, str(uuid.uuid4()), ["read", "run", "steer"])
    pauses.sql(
        "UPDATE portal_apikey SET expires_at = now() + '1 day' WHERE scopes = '{read,run,steer}'"
    )
    before = newest(pauses, "portal_apikey")
    mine, theirs = (OpenForm(operator, page_of_newest(pauses, "portal_apikey")) for _ in range(2))
    theirs.save(scopes=["read", "run"], name="theirs")

    told = text_of(mine.save(scopes=["read", "steer", "answer"], name="<b>mine"))
    assert STALE in told
    assert "Name: now “theirs”. Saving again replaces that with what you typed." in told
    assert newest(pauses, "portal_apikey").scopes == ["read", "run"]

    # The page that told of one change is itself stale after the next.
    theirs.save(scopes=["run"])
    assert STALE in text_of(mine.save())
    assert SAVED in text_of(mine.save())
    key = newest(pauses, "portal_apikey")
    assert (key.scopes, key.name, key.expires_at) == (["answer"], "<b>mine", before.expires_at)

    operator.post("/admin/portal/apikey/", action="revoke", _selected_action=key.id, index=0)
    assert "This key has been revoked" in text_of(mine.save(name="late"))


def test_every_other_kind_of_form_keeps_a_change_that_it_never_showed(pauses, operator):
    name = str(uuid.uuid4())
    permission = id_of(pauses, "auth_permission", "codename", "change_user")
    hook = {"channel": "webhook", "new_url": f"{pauses.url}/ok", "events": "action.expired"}
    rule = {"action": name, "comparison": ">", "approvals": 1, "expires_in": "2 days"}
    for table, first, theirs, mine in [
        ("auth_group", {"permissions": permission}, {"permissions": None}, {"name": f"{name}!"}),
        ("consistency_client", {}, {"name": f"{name}!"}, {}),
        ("consistency_rule", rule, {"approvals": 3, "expires_in": "1 hour"}, {"name": "mine"}),
        ("portal_destination", hook | {"is_active": "on"}, {"is_active": None}, {"name": "mine"}),
    ]:
        operator.post(f"/admin/{table.replace('_', '/')}/add/", name=name, **first)
        path = page_of_newest(pauses, table)
        stale, other = OpenForm(operator, path), OpenForm(operator, path)
        assert SAVED in text_of(other.save(**theirs)), table

        assert STALE in text_of(stale.save(**mine)), table
        assert SAVED in text_of(stale.save()), table
        for field, value in (theirs | mine).items():
            assert OpenForm(operator, path).fields.get(field) == (value and [str(value)]), table


def test_stale_destination_form_tells_of_a_new_url_without_showing_it(pauses, operator):
    hook = {"name": "moved", "channel": "webhook", "events": "action.expired"}
    operator.post("/admin/portal/destination/add/", new_url=f"{pauses.url}/first-hush", **hook)
    path = page_of_newest(pauses, "portal_destination")
    stale = OpenForm(operator, path)
    OpenForm(operator, path).save(new_url=f"{pauses.url}/second-hush", replaces_secret="on")

    reply = stale.save(has_arguments="on")

    assert "URL: replaced. Signing secret: replaced." in text_of(reply)
    assert "-hush" not in reply.text
    assert not newest(pauses, "portal_destination").has_arguments


def test_form_is_not_stale_after_a_login_or_the_same_change(pauses, operator, person):
    path, name = page_of_newest(pauses, "auth_user"), newest(pauses, "auth_user").username
    one, other = OpenForm(operator, path), OpenForm(operator, path)
    pauses.sql("UPDATE auth_user SET last_login = '2026-01-01' WHERE username = %s", name)

    assert SAVED in text_of(one.save(last_name="Lee"))
    assert SAVED in text_of(other.save(last_name="Lee"))
    assert newest(pauses, "auth_user").last_login.year == 2026


@pytest.mark.parametrize("shown", [None, "damaged"])
def test_page_that_does_not_say_what_it_showed_is_checked_too(pauses, operator, person, shown):
    """Release 0.1.0 served such pages, and they may stay open through an upgrade."""
    path = page_of_newest(pauses, "auth_user")
    stale = OpenForm(operator, path)
    OpenForm(operator, path).save(is_active=None)

    assert "Active: now off" in text_of(stale.save(_shown=shown))
    assert not newest(pauses, "auth_user").is_active


@pytest.mark.parametrize("form", ["user", "password", "own password"])
def test_deactivation_that_commits_during_a_save_is_kept(pauses, operator, person, form):
    user, path = newest(pauses, "auth_user"), page_of_newest(pauses, "auth_user")
    given = dict.fromkeys(["password1", "password2", "new_password1", "new_password2"], PASSWORD)
    opened = OpenForm(operator, path)
    save = {
        "user": lambda: opened.save(first_name="Ann"),
        "password": lambda: operator.post(f"/admin/auth/user/{user.id}/password/", **given),
        "own password": lambda: person.post(
            "/admin/password_change/", old_password="password", **given
        ),
    }[form]

    with ThreadPoolExecutor() as pool, psycopg.connect(pauses.database_url) as colleague:
        colleague.execute("UPDATE auth_user SET is_active = false WHERE id = %s", [user.id])
        saving = pool.submit(save)
        wait_for(lambda: pauses.sql(BLOCKED))

    assert saving.result().is_success
    assert not newest(pauses, "auth_user").is_active


def test_changepassword_keeps_a_deactivation_made_while_it_prompted(pauses, person):
    user = newest(pauses, "auth_user")
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        [*INTERLOCK, "changepassword", user.username],
        env=pauses.env,
        stdin=terminal,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as command:
        for prompt in (b"Password: ", b"Password (again): "):
            printed = b""
            while not printed.endswith(prompt):
                printed += command.stderr.read(1) or pytest.fail(printed.decode())
            pauses.sql("UPDATE auth_user SET is_active = false WHERE id = %s", user.id)
            os.write(keyboard, f"{PASSWORD}\n".encode())
        command.communicate()
    os.close(keyboard)
    os.close(terminal)

    after = newest(pauses, "auth_user")
    assert (after.password != user.password, after.is_active) == (True, False)
