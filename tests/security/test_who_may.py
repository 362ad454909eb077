"""Every URL that the resolver knows, tried as each kind of visitor. A new page needs a row here."""

import contextlib
import re
import uuid
from enum import IntEnum

import httpx
import pytest
from django.contrib import admin
from django.urls import get_resolver
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from portal.api.routes import api
from portal.live.topics import Topic
from tests.console.cases import Cases
from tests.notices.receivers import receiving
from tests.resources.users import User
from tests.support.browser import Operator
from tests.support.cluster import NO_CERTIFICATES
from tests.support.waiting import wait_for

Role = IntEnum("Role", "anyone viewer operator admin nobody")
ANYONE, VIEWER, OPERATOR, ADMIN, NOBODY = Role

# The least role that may GET it, and that may POST to it. A page with no form ignores a POST.
PAGES = {
    "": (VIEWER, VIEWER),
    "login/": (ANYONE, ANYONE),
    "logout/": (VIEWER, VIEWER),
    "password_change/": (VIEWER, VIEWER),
    "password_change/done/": (VIEWER, VIEWER),
    "inbox/": (VIEWER, VIEWER),
    "inbox/<action_id>/": (VIEWER, OPERATOR),
    "inbox/<action_id>/next/": (VIEWER, VIEWER),
    "inbox/<action_id>/status/<revision>/": (VIEWER, VIEWER),
    "inbox/bulk/": (OPERATOR, OPERATOR),
    "effects/": (VIEWER, VIEWER),
    "effects/<effect_id>/": (VIEWER, OPERATOR),
    "unfinished/": (VIEWER, VIEWER),
    "unfinished/<action_id>/": (VIEWER, OPERATOR),
    "locks/": (VIEWER, VIEWER),
    "locks/<thread>/<fence>/": (OPERATOR, OPERATOR),
    "restore/": (ADMIN, ADMIN),
    "counts/<page>/": (VIEWER, VIEWER),
    "graphs/": (VIEWER, ADMIN),
    "graphs/<name>/": (VIEWER, OPERATOR),
    "migrations/": (VIEWER, ADMIN),
    "migrations/history/": (VIEWER, VIEWER),
    "migrations/quarantine/": (VIEWER, VIEWER),
    "migrations/quarantine/<thread>/": (VIEWER, ADMIN),
    "migrations/quarantine/<thread>/correct/": (ADMIN, ADMIN),
    "failures/": (VIEWER, OPERATOR),
    "threads/<key>/edit/": (ADMIN, ADMIN),
    "threads/<key>/fork/": (ADMIN, ADMIN),
    "threads/<key>/continue/": (OPERATOR, OPERATOR),
    "audit/": (VIEWER, VIEWER),
    "audit/<position>/": (VIEWER, VIEWER),
    "api/": (VIEWER, VIEWER),
    "api/openapi.json": (VIEWER, VIEWER),
    "portal/destination/<key>/test/": (ADMIN, ADMIN),
    "portal/destination/<key>/secret/": (ADMIN, ADMIN),
    "auth/user/<id>/password/": (ADMIN, ADMIN),
    # Django's and the theme's own.
    "search/": (VIEWER, VIEWER),
    "autocomplete/": (NOBODY, VIEWER),
    "jsi18n/": (VIEWER, VIEWER),
    "r/<content_type_id>/<object_id>/": (VIEWER, VIEWER),
    "<app_label>/": (VIEWER, VIEWER),
    "<url>": (VIEWER, VIEWER),
}
# The least role that may view, add, change and delete one.
MODELS = {
    "auth/group": (ADMIN, ADMIN, ADMIN, ADMIN),
    "auth/user": (ADMIN, ADMIN, ADMIN, ADMIN),
    "consistency/client": (ADMIN, ADMIN, ADMIN, NOBODY),
    "consistency/rule": (VIEWER, ADMIN, ADMIN, ADMIN),
    "consistency/run": (VIEWER, NOBODY, OPERATOR, NOBODY),
    "consistency/thread": (VIEWER, NOBODY, OPERATOR, NOBODY),
    "portal/apikey": (ADMIN, ADMIN, ADMIN, NOBODY),
    "portal/cron": (VIEWER, NOBODY, ADMIN, ADMIN),
    "portal/destination": (ADMIN, ADMIN, ADMIN, NOBODY),
    "portal/notice": (ADMIN, NOBODY, ADMIN, NOBODY),
}
for model, (view, add, change, delete) in MODELS.items():
    PAGES |= {
        f"{model}/": (view, view),
        f"{model}/add/": (add, add),
        f"{model}/<object_id>/": (VIEWER, VIEWER),  # Only redirects.
        f"{model}/<object_id>/history/": (view, view),
        f"{model}/<object_id>/change/": (view, change),
        f"{model}/<object_id>/delete/": (delete, delete),
    }
OPEN_ROUTES = {"ok", "info", "ready"}
# What the buttons send. Someone who may only look sends it all, to every page.
PRESSED = {"verdict": "approve", "action": "retry", "pause": "support", "post": "yes"}
# They change by themselves, or with any visit.
RESTLESS = "portal_writer|session|axes_|worker|tally|portal_apikey"


def routes(patterns, prefix=""):
    for each in patterns:
        route = re.sub(r"\^?\(\?P(<\w+>)[^)]*\)|\$", r"\1", str(each.pattern))
        route = prefix + re.sub(r"<\w+:", "<", route)
        yield from routes(each.url_patterns, route) if hasattr(each, "url_patterns") else [route]


def admin_routes():
    found = {each for each in routes(get_resolver().url_patterns) if each.startswith("admin/")}
    return sorted(
        (each.removeprefix("admin/") for each in found), key=lambda r: (r == "logout/", r)
    )


def api_routes():
    everything = set(routes(get_resolver().url_patterns))
    return sorted({"metrics", *everything} - {"", *(f"admin/{each}" for each in admin_routes())})


def filled(route, values):
    return re.sub(r"<(\w+)>", lambda name: str(values[name[1]]), route)


def contents(cluster):
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'public' AND tablename !~ %s"
    digests = " UNION ALL ".join(
        f"SELECT '{name}', md5(string_agg(t::text, '' ORDER BY t::text)) FROM {name} AS t"
        for (name,) in cluster.sql(tables, RESTLESS)
    )
    keys = cluster.sql("SELECT id, scopes, revoked_at FROM portal_apikey ORDER BY id")
    return dict(cluster.sql(digests), keys=keys)


@pytest.fixture(scope="module")
def rows(cluster, tmp_path_factory):
    """One of everything, so that no refusal is merely a 404."""
    cases, sdk = Cases(cluster, tmp_path_factory.mktemp("world")), cluster.sdk
    cases.start("interrupted", order="B-1")
    failed, root = cases.failed(), Operator.in_groups(cluster, "root", "Admin")
    assistant = sdk.assistants.create("support", name="owner's own")["assistant_id"]
    cron = sdk.crons.create(assistant, schedule="0 0 29 2 *")["cron_id"]
    sdk.store.put_item(["owner's own"], "k", {})
    root.post("/admin/auth/group/add/", name="finance")
    rule = {"name": "r", "action": "other", "comparison": ">", "approvals": 1}
    root.post("/admin/consistency/rule/add/", **rule)
    with receiving() as receiver:
        hook = {"name": "d", "channel": "webhook", "new_url": receiver.url, "is_active": "on"}
        root.post("/admin/portal/destination/add/", **hook, events="action.expired")
        ((destination,),) = cluster.sql("SELECT max(id) FROM portal_destination")
        root.post(f"/admin/portal/destination/{destination}/test/")
        wait_for(lambda: not cluster.sql("SELECT 1 FROM portal_notice WHERE status = 'pending'"))
        tables = [*MODELS, "consistency/pendingaction", "consistency/effect"]
        last = {
            name: cluster.sql(f"SELECT max(id) FROM {name.replace('/', '_')}")[0].max
            for name in tables
        }
        assert all(last.values()), last
        yield last | {
            "action_id": last["consistency/pendingaction"],
            "effect_id": last["consistency/effect"],
            "thread": failed.key,
            "thread_id": failed.thread,
            "run_id": failed.run_id,
            "checkpoint_id": sdk.threads.get_state(failed.thread)["checkpoint_id"],
            "assistant_id": assistant,
            "cron_id": cron,
            "name": "support",
            "page": "inbox",
            "app_label": "consistency",
            **dict.fromkeys(["revision", "fence", "position", "content_type_id"], 1),
            **dict.fromkeys(["url", "namespace"], "other"),
        }


def visitor(cluster, who):
    if who in Role.__members__ and who != "anyone":
        return Operator.in_groups(cluster, f"{who}-{uuid.uuid4()}", who.title()).http
    if who == "key":
        return User(cluster, "stranger", ["read", "run", "answer", "steer"]).raw
    return httpx.Client(base_url=cluster.url, verify=NO_CERTIFICATES)


def listen(cluster, http, topic):
    cookies = "; ".join(f"{name}={value}" for name, value in http.cookies.items())
    headers = {"Cookie": cookies, "x-api-key": http.headers.get("x-api-key", "")}
    address = f"{cluster.url.replace('http', 'ws')}/admin/live/?topic={topic}"
    return connect(address, origin=cluster.url, additional_headers=headers, proxy=None)


def test_table_names_every_page():
    assert set(admin_routes()) == set(PAGES)


@pytest.mark.parametrize("who", ["anyone", "key", "viewer", "operator", "admin"])
def test_each_visitor_gets_what_the_table_says(cluster, rows, who):
    http, role, wrong = visitor(cluster, who), Role.__members__.get(who, ANYONE), []
    http.get("/admin/login/")
    before = contents(cluster)

    for topic in Topic:
        try:
            with listen(cluster, http, topic):
                assert role >= VIEWER, topic
        except InvalidStatus as refusal:
            assert (role, refusal.response.status_code) == (ANYONE, 403), topic

    # A login is no key.
    for route in api_routes() if who != "key" else ():
        for method in ("GET", "POST"):
            status = http.request(method, f"/{filled(route, rows)}").status_code
            if (status == 401) == (route in OPEN_ROUTES):
                wrong.append((method, route, status))

    for route in admin_routes():
        own = rows.get("/".join(route.split("/")[:2]), rows["thread"])
        path = "/admin/" + filled(route, rows | dict.fromkeys(["object_id", "id", "key"], own))
        # Without the sidebar, which would take most of the time.
        headers = {"X-CSRFToken": http.cookies["csrftoken"], "X-Live": "1"}
        for method, least in zip(("GET", "POST"), PAGES[route], strict=True):
            data = PRESSED if method == "POST" and role <= VIEWER else None
            reply = http.request(method, path, data=data, headers=headers, follow_redirects=False)
            sent_to = reply.headers.get("location", "")
            is_refused = reply.status_code == 403 or (
                role == ANYONE and (sent_to.startswith("/admin/login/") or sent_to == "/admin/")
            )
            if is_refused != (role < least) or reply.is_server_error:
                wrong.append((method, route, reply.status_code))

    assert not wrong
    if role <= VIEWER:
        assert contents(cluster) == before


def test_viewer_can_use_no_lists_action(cluster, rows):
    viewer, before = Operator.in_groups(cluster, "looker", "Viewer"), contents(cluster)
    admin_routes()  # Registers the models.

    for model, page in admin.site._registry.items():
        name = f"{model._meta.app_label}/{model._meta.model_name}"
        for action in ["delete_selected", *(page.actions or ())]:
            chosen = {"_selected_action": rows[name], "post": "yes", "is_confirmed": "1"}
            assert not viewer.post(f"/admin/{name}/", action=action, **chosen).is_server_error

    assert contents(cluster) == before


def test_another_clients_key_sees_and_changes_nothing(cluster, rows):
    stranger, before = visitor(cluster, "key"), contents(cluster)
    own = [rows[name] for name in ("thread_id", "run_id", "assistant_id", "cron_id")]
    bodies = {
        "runs(/wait|/stream)?": {"assistant_id": "support"},
        "runs/crons": {"assistant_id": "support", "schedule": "@yearly"},
        "checkpoint": {"checkpoint": {}},
        "latest": {"version": 1},
    }
    documented = api.get_openapi_schema()["paths"]
    assert {re.sub("{(.*?)}", r"<\1>", path[1:]) for path in documented} == {*api_routes()} - {
        "docs",
        "openapi.json",
        "metrics",
    }

    for path, methods in documented.items():
        body = next((b for end, b in bodies.items() if re.search(f"/{end}$", path)), {})
        for method in methods if "{" in path else ():
            reply = stranger.request(method, path.format(**rows), json=body)
            assert reply.status_code == 404, (method, path, reply.text)
        if path.endswith(("/search", "/count", "/namespaces")):
            found = stranger.post(path, json={"namespace_prefix": []} if "items" in path else {})
            assert not any(each in found.raise_for_status().text for each in [*own, "owner's"])
    for path, body in [
        ("/runs", {"assistant_id": rows["assistant_id"]}),
        ("/runs/crons", {"assistant_id": rows["assistant_id"], "schedule": "@yearly"}),
        ("/runs/cancel", {"thread_id": rows["thread_id"], "run_ids": [rows["run_id"]]}),
    ]:
        assert stranger.post(path, json=body).status_code == 404, path
    stranger.post("/threads/prune", json={"thread_ids": [rows["thread_id"]]})
    stranger.request("DELETE", "/store/items", json={"namespace": ["owner's own"], "key": "k"})

    assert stranger.get("/metrics").status_code == 403
    assert contents(cluster) == before


def test_admin_group_lacks_nothing_that_a_superuser_could_give_it(cluster):
    """So making oneself a superuser, which the user form allows, gains nothing."""
    assert not cluster.sql(
        """SELECT id FROM auth_permission EXCEPT SELECT permission_id FROM auth_group_permissions
        JOIN auth_group ON auth_group.id = group_id WHERE name = 'Admin'"""
    )


def test_losing_access_ends_a_quiet_socket_and_the_live_output(cluster, rows):
    losses = {
        "deactivated": "UPDATE auth_user SET is_active = false WHERE username = %s",
        "new-password": "UPDATE auth_user SET password = 'other' WHERE username = %s",
        "demoted": """DELETE FROM auth_user_groups USING auth_user
            WHERE user_id = auth_user.id AND username = %s""",
    }
    people = {name: Operator.in_groups(cluster, name, "Viewer").http for name in [*losses, "stays"]}
    page = f"/admin/consistency/thread/{rows['thread']}/change/"

    with contextlib.ExitStack() as stack:
        sockets = {
            name: stack.enter_context(listen(cluster, http, "migrations"))
            for name, http in people.items()
        }
        for name, statement in losses.items():
            cluster.sql(statement, name)

        for name in losses:
            with pytest.raises(ConnectionClosed):
                sockets[name].recv(20)
            assert not people[name].get(page, follow_redirects=False).is_success
        assert sockets["stays"].ping().wait(20)
        assert people["stays"].get(page, follow_redirects=False).is_success


def test_key_that_loses_a_scope_loses_its_streams(cluster):
    http = User(cluster, f"narrowed-{uuid.uuid4()}", ["read", "run"]).raw
    thread = http.post("/threads", json={}).json()["thread_id"]
    with http.stream("GET", f"/threads/{thread}/stream") as stream:
        narrow = "UPDATE portal_apikey SET scopes = '{run}' WHERE prefix = %s RETURNING id"
        assert cluster.sql(narrow, http.headers["x-api-key"][:12])

        # An open stream would send a keep-alive next.
        said = next(line for line in stream.iter_lines() if line.startswith(("data", ":")))
        assert "KeyRevoked" in said


def test_key_without_read_is_told_nothing_that_is_stored(cluster, tmp_path):
    hush, owner = "only-for-readers", User(cluster, str(uuid.uuid4()))
    given = {"order": "A-1", "card_number": hush, "world": str(tmp_path), "messages": []}
    run = {"assistant_id": "support", "input": given, "metadata": {"note": hush}}
    settings = {"context": {"token": hush}, "metadata": {"note": hush}}
    blind, leaks, served = owner.with_scopes("run", "answer", "steer").raw, [], set()

    def stored(*, fails):
        """Anew for each route, as some delete it."""
        thread = owner.threads.create(metadata={"note": hush})["thread_id"]
        assistant = owner.assistants.create("support", description=hush, **settings)
        cron = owner.crons.create_for_thread(thread, "support", schedule="@yearly", input=given)
        body = run | {"input": given | {"order": "none"}} if fails else run
        reply = owner.raw.post(f"/threads/{thread}/runs/wait", json=body)
        return {
            "thread_id": thread,
            "run_id": reply.headers["content-location"].rpartition("/")[2],
            "assistant_id": assistant["assistant_id"],
            "cron_id": cron["cron_id"],
            **dict.fromkeys(["checkpoint_id", "namespace"], "any"),
        }

    def body_for(path, ids):
        again = {"if_exists": "do_nothing"}
        bodies = {
            "^/threads$": {"thread_id": ids["thread_id"], **again},
            "^/assistants$": {"assistant_id": ids["assistant_id"], "graph_id": "support", **again},
            "/runs(/wait|/stream)?$": {"assistant_id": "support"},
            "/runs/batch$": [{"assistant_id": "support"}],
            "/runs/crons$": {"assistant_id": "support", "schedule": "@yearly"},
            "^/runs/cancel$": {"thread_id": ids["thread_id"], "status": "all"},
            "/prune$": {"thread_ids": [ids["thread_id"]], "strategy": "keep_latest"},
            "/state$": {"values": {"amount": 1}},
            "/latest$": {"version": 1},
            "^/store/items$": {"namespace": ["a"], "key": "k"},
        }
        return next((body for end, body in bodies.items() if re.search(end, path)), {})

    shared = stored(fails=False)
    for path, methods in api.get_openapi_schema()["paths"].items():
        for method in methods if path[1:] not in OPEN_ROUTES else ():
            is_own = "{" in path and method != "get"
            ids = stored(fails=path.endswith("/retry")) if is_own else shared
            body = body_for(path, ids) | {"value": {}} if method == "put" else body_for(path, ids)
            query = {"wait": True} if path.endswith("}/cancel") else {}
            reply = blind.request(method, path.format(**ids), params=query, json=body)
            assert reply.is_success or "`read`" in reply.text, (method, path, reply.text)
            served |= {(method, path)} if reply.is_success else set()
            leaks += [(method, path)] * (hush in reply.text)

    assert not leaks
    assert {("patch", "/threads/{thread_id}"), ("post", "/threads/{thread_id}/copy")} < served


def test_key_without_read_gets_only_results_of_its_own_input(cluster, tmp_path):
    owner = User(cluster, str(uuid.uuid4()))
    blind, hook = owner.with_scopes("run", "steer"), {"webhook": "https://localhost/"}
    given = {"order": "A-1", "card_number": "only-for-readers", "world": str(tmp_path)}
    body, once = {"assistant_id": "support", "input": given}, {"Idempotency-Key": "mine"}
    thread = blind.new_thread()

    assert blind.runs.wait(None, "support", input=given)["amount"] == 84
    for _ in range(2):
        assert blind.runs.wait(thread, "support", input=given, headers=once)["amount"] == 84

    path, new = f"/threads/{thread}/runs", f"/threads/{blind.new_thread()}/runs"
    owner.raw.post(f"{path}/wait", json=body, headers={"Idempotency-Key": "theirs"})
    cron = owner.crons.create("support", schedule="@yearly", input=given)["cron_id"]
    state = owner.raw.get(f"/threads/{thread}/state")
    refused = [
        blind.raw.post(f"{path}/wait", json=body),
        blind.raw.post(f"{path}/wait", json=body, headers={"If-Match": state.headers["etag"]}),
        blind.raw.post(f"/threads/{blind.threads.copy(thread)['thread_id']}/runs/wait", json=body),
        blind.raw.post(path, json=body | hook),
        blind.raw.post(f"{new}/wait", json=body | {"after_seconds": 1}),
        blind.raw.post(f"{path}/crons", json=body | hook | {"schedule": "@yearly"}),
        blind.raw.patch(f"/runs/crons/{cron}", json=hook),
    ]
    assert [(each.status_code, "`read`" in each.text) for each in refused] == [(403, True)] * 7
    replayed = blind.raw.post(f"{path}/wait", json=body, headers={"Idempotency-Key": "theirs"})
    assert replayed.status_code == 422
    edit = blind.raw.post(f"/threads/{thread}/state", json={"values": {"messages": [{"a": 1}]}})
    assert (edit.status_code, "`read`" in edit.text) == (422, True)
    assert len(owner.runs.list(thread)) == 2
