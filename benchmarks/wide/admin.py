"""The admin's pages and buttons."""

import re
from functools import partial

from django.contrib import admin
from django.urls import URLResolver, resolve

from benchmarks.wide.examples import booking, failed_delivery
from benchmarks.wide.stopwatch import assert_all_timed, having
from portal.admin import urls
from portal.masking import MASKED
from tests.support.browser import settled
from tests.support.waiting import wait_for

# Timed besides every page in the sidebar.
PAGES = [
    "/admin/?period=day",
    "/admin/locks/?period=day",
    "/admin/migrations/quarantine/",
    "/admin/locks/{held}/{fence}/",
    "/admin/migrations/quarantine/{quarantined}/",
    "/admin/migrations/quarantine/{quarantined}/correct/",
    "/admin/migrations/history/",
    "/admin/restore/",
    "/admin/counts/inbox/",
    "/admin/search/?s=run",
    "/admin/consistency/",
    "/admin/password_change/",
    "/admin/auth/user/1/password/",
    "/admin/api/openapi.json",
    "/admin/inbox/?graph=refunds",  # It has a secret field, and most of the inbox.
    "/admin/consistency/run/?failures=unresolved&graph=refunds",
    "/admin/inbox/{action}/",
    "/admin/inbox/{action}/status/0/",
    "/admin/effects/{effect}/",
    "/admin/effects/?status=done",
    "/admin/audit/1/",
    "/admin/audit/?search=nobody",
    "/admin/audit/?event=key",
    "/admin/portal/notice/?status__exact=failed",
    "/admin/consistency/thread/?status__exact=error",
    "/admin/consistency/thread/?client__id__exact=2",
    "/admin/consistency/thread/?graph=chat",
    "/admin/consistency/thread/?graph=long",
    "/admin/consistency/thread/?client__id__exact=1&graph=long",
    "/admin/consistency/thread/{quarantined}/change/",
    "/admin/consistency/thread/?q={thread_id}",
    "/admin/consistency/thread/{chat_key}/change/",
    "/admin/consistency/thread/{thread_key}/change/",
    "/admin/consistency/thread/{thread_key}/change/?checkpoint={checkpoint_id}",
    "/admin/consistency/run/?status__exact=error",
    "/admin/consistency/run/?status__exact=pending",
    "/admin/consistency/run/?status__exact=timeout",
    "/admin/consistency/run/?graph=long",
    "/admin/consistency/run/?q={run_id}",
    "/admin/consistency/run/?q=order=o15000",
    "/admin/consistency/run/?q=a",
    "/admin/consistency/run/?client__id__exact=2",
    "/admin/consistency/run/?failures=unresolved&error_class=KeyError",
    "/admin/consistency/run/{run_key}/change/",
    "/admin/threads/{thread_key}/edit/",
    "/admin/threads/{thread_key}/fork/?checkpoint={checkpoint_id}",
    "/admin/graphs/long/",
    "/admin/graphs/chain5/",
    "/admin/graphs/writing/",
]
NOT_TIMED = {
    # Django's own, which read no table that grows.
    *("login/", "logout/", "password_change/done/", "jsi18n/"),
    # No page uses them.
    *("autocomplete/", "r/<path:content_type_id>/<path:object_id>/"),
    # It would send a notice.
    "portal/destination/<int:key>/test/",
}
# Django's redirects: from a row to its change page, and to add a missing slash.
REDIRECTS = ("/<path:object_id>/", "(?P<url>.*)$")
HELD = "SELECT id, fence FROM consistency_thread WHERE fence IS NOT NULL LIMIT 1"
OLDEST_ACTION = "SELECT min(id) FROM consistency_pendingaction WHERE status = 'pending'"
UNKNOWN_EFFECT = "SELECT id FROM consistency_effect WHERE thread_id = %s AND status = 'unknown'"


def time_page(site, path, note="", **ids):
    def is_shown(reply):
        return reply.status_code == 200 and not reply.history  # A bad filter redirects.

    site.time(f"GET {path}  {note}", lambda: site.operator.http.get(path.format(**ids)), is_shown)


def time_pages(site):
    sidebar = site.operator.http.get("/admin/").text.partition('id="nav-sidebar-apps"')[2]
    links = re.findall(r'href="(/admin/[^"]*)"', sidebar.partition('id="main"')[0])
    assert "/admin/inbox/" in links
    ids = site.ids_of(site.real["long"]) | {
        "chat_key": site.ids_of(site.real["chat"])["thread_key"],
        "action": site.value(OLDEST_ACTION),
        "effect": site.value("SELECT min(id) FROM consistency_effect"),
        "quarantined": site.value("SELECT min(thread_id) FROM consistency_quarantine"),
    }
    ids["held"], ids["fence"] = site.cluster.sql(HELD)[0]
    for path in dict.fromkeys(links + PAGES):
        time_page(site, path, **ids)
    inbox = site.operator.http.get("/admin/inbox/?graph=refunds").text
    assert MASKED in inbox
    after = partial(site.operator.http.get, "/admin/inbox/{action}/next/".format(**ids))
    site.time("GET /admin/inbox/{action}/next/", after, lambda reply: reply.is_success)
    for model in admin.site._registry:
        _time_model(site, model._meta)


def _time_model(site, meta):
    """The pages that Django gives each model. Some are refused to everyone."""
    base = f"/admin/{meta.app_label}/{meta.model_name}"
    first = site.value(f"SELECT min(id) FROM {meta.db_table}")
    time_page(site, f"{base}/{{first}}/change/", first=first)
    for path in (f"{base}/add/", f"{base}/{{first}}/history/", f"{base}/{{first}}/delete/"):
        get = partial(site.operator.http.get, path.format(first=first))
        site.time(f"GET {path}", get, lambda reply: reply.status_code in (200, 403))


def time_actions(site):
    """Each time includes the page that follows the button."""

    def press(path, note, fields, shown, given=dict, **options):
        def act(form={}, **ids):  # noqa: B006
            return site.operator.post(path.format(**ids), **fields, **form).raise_for_status().text

        site.time(f"POST {path}  {note}", act, having(shown), given=given, **options)

    def waiting():
        (action,) = site.operator.waiting(site.run("booking", booking()))
        return {"action": action.path.split("/")[-2]}

    def ten_waiting():
        return {"form": {"chosen": [f"{waiting()['action']}.0" for _ in range(10)]}}

    def unknown():
        thread = failed_delivery(site, "lose_replies")["thread_key"]
        return {"effect": site.value(UNKNOWN_EFFECT, thread)}

    def declined():
        site.wait_until_quiet()
        site.sandbox.post("/faults", {"path": "/bookings", "refuse": 1}).raise_for_status()
        (action,) = site.operator.waiting(thread := site.run("booking", booking()))
        site.operator.post(action.path, verdict="approve")
        wait_for(lambda: site.sdk.threads.get(thread)["status"] == "error")
        return {"action": action.id}

    def at_rest(edited_as=None):
        settled(site.cluster, thread := site.run("chain5", {"n": 0}))
        if edited_as:
            site.sdk.threads.update_state(thread, {"n": 0}, as_node=edited_as)
        ids = site.ids_of(thread)
        page = site.operator.http.get("/admin/threads/{thread_key}/edit/".format(**ids)).text
        return ids | {"form": {"revision": re.search('name="revision" value="(.*?)"', page)[1]}}

    press("/admin/inbox/{action}/", "approve", {"verdict": "approve"}, "Approved", waiting)
    press("/admin/inbox/{action}/", "reject", {"verdict": "reject"}, "Rejected", waiting)
    in_bulk = {"verdict": "reject", "is_confirmed": "on"}
    press("/admin/inbox/bulk/", "reject 10", in_bulk, "Rejected.", ten_waiting, repeats=1)
    press("/admin/effects/{effect}/", "settle", {"verdict": "not_done"}, "Settled", unknown)
    time_page(site, "/admin/unfinished/{action}/", **declined())
    press("/admin/unfinished/{action}/", "dismiss", {"reason": "Done."}, "Dismissed", declined)
    run, retry = "/admin/consistency/run/{run_key}/change/", {"action": "retry"}
    press(run, "retry", retry, "1 run retried", lambda: failed_delivery(site))
    press("/admin/threads/{thread_key}/edit/", "", {"values": '{"n": 9}'}, "was changed", at_rest)
    fork = "/admin/threads/{thread_key}/fork/?checkpoint={checkpoint_id}"
    press(fork, "", {}, "was forked", at_rest)
    press("/admin/threads/{thread_key}/continue/", "", {}, "goes on", partial(at_rest, "s0"))
    press("/admin/portal/destination/1/secret/", "", {}, "Signing secret")
    press(
        "/admin/audit/", "export all", {"export": "csv"}, "action.approved", repeats=1, limit=None
    )
    _check_all_timed(site)


def _check_all_timed(site):
    paths = [name.split()[1].partition("?")[0] for name in site.timings if " /admin/" in name]
    timed = {resolve(re.sub("{.*?}", "1", path)).route.removeprefix("admin/") for path in paths}
    routes = {route for route in _routes(urls.urlpatterns) if not route.endswith(REDIRECTS)}
    assert_all_timed(routes - NOT_TIMED, timed)


def _routes(patterns, prefix=""):
    for each in patterns:
        route = prefix + str(each.pattern).removeprefix("^")
        yield from _routes(each.url_patterns, route) if isinstance(each, URLResolver) else [route]
