"""The admin's pages and buttons."""

import re

from benchmarks.wide.examples import booking, failed_delivery
from benchmarks.wide.stopwatch import having
from tests.support.browser import settled

# Timed besides every page in the sidebar.
PAGES = [
    "/admin/?period=day",
    "/admin/locks/?period=day",
    "/admin/migrations/quarantine/",
    "/admin/migrations/history/",
    "/admin/inbox/{action}/",
    "/admin/effects/{effect}/",
    "/admin/effects/?status=done",
    "/admin/audit/1/",
    "/admin/audit/?search=nobody",
    "/admin/audit/?event=key",
    "/admin/portal/notice/?status__exact=failed",
    "/admin/consistency/thread/?status__exact=error",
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
    }
    for path in dict.fromkeys(links + PAGES):
        time_page(site, path, **ids)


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

    def at_rest():
        settled(site.cluster, thread := site.run("chain5", {"n": 0}))
        ids = site.ids_of(thread)
        page = site.operator.http.get("/admin/threads/{thread_key}/edit/".format(**ids)).text
        return ids | {"form": {"revision": re.search('name="revision" value="(.*?)"', page)[1]}}

    press("/admin/inbox/{action}/", "approve", {"verdict": "approve"}, "Approved", waiting)
    press("/admin/inbox/{action}/", "reject", {"verdict": "reject"}, "Rejected", waiting)
    in_bulk = {"verdict": "reject", "is_confirmed": "on"}
    press("/admin/inbox/bulk/", "reject 10", in_bulk, "Rejected.", ten_waiting, repeats=1)
    press("/admin/effects/{effect}/", "settle", {"verdict": "not_done"}, "Settled", unknown)
    run, retry = "/admin/consistency/run/{run_key}/change/", {"action": "retry"}
    press(run, "retry", retry, "1 run retried", lambda: failed_delivery(site))
    press("/admin/threads/{thread_key}/edit/", "", {"values": '{"n": 9}'}, "was changed", at_rest)
    fork = "/admin/threads/{thread_key}/fork/?checkpoint={checkpoint_id}"
    press(fork, "", {}, "was forked", at_rest)
    press(
        "/admin/audit/", "export all", {"export": "csv"}, "action.approved", repeats=1, limit=None
    )
