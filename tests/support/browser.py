"""An operator at the admin: in Chromium, or posting its forms where a browser adds nothing."""

import contextlib
import html
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
from django.contrib.auth.hashers import PBKDF2PasswordHasher
from playwright.sync_api import expect, sync_playwright

from tests.support.cluster import NO_CERTIFICATES
from tests.support.waiting import wait_for

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
# Chromium would load two pages for the address bar of each new window, and keep a spare process.
# This option replaces Playwright's own, so it ends with those that matter here from that list.
QUIET.append(
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess,"
    "AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,HttpsUpgrades,"
    "HttpsFirstBalancedModeAutoEnable,LensOverlay,MediaRouter,PaintHolding,OptimizationHints,"
    "NetworkTimeServiceQuerying,AimEnabled,PreconnectToSearch"
)

expect.set_options(timeout=20_000)


@contextlib.contextmanager
def chromium():
    """Keep it to one test module: while Playwright runs, this thread cannot run async tests."""
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "Chromium is not on PATH. `make test` installs it."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


@contextlib.contextmanager
def admin_page(browser, cluster, operator=None, **options):
    """A tab, logged in as `operator` if given. It may ask no other host, and no script may fail."""
    faults = []

    def check_host(request):
        if urlsplit(request.url).hostname not in ("127.0.0.1", None):
            faults.append(request.url)

    def check_policy(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    with browser.new_context(base_url=cluster.url, **options) as context:
        context.set_default_timeout(20_000)
        context.on("request", check_host)
        context.on("weberror", lambda failure: faults.append(failure.error))
        context.on("console", check_policy)
        for name, value in operator.http.cookies.items() if operator else ():
            context.add_cookies([{"name": name, "value": value, "url": cluster.url}])
        yield context.new_page()
    assert not faults


class Operator:
    """Logged in over plain HTTP, by default as the cluster's superuser."""

    def __init__(self, cluster, login=None):
        self.cluster = cluster
        self.http = httpx.Client(
            base_url=cluster.url, timeout=60, follow_redirects=True, verify=NO_CERTIFICATES
        )
        self.http.get("/admin/login/")
        assert self.post("/admin/login/", **(login or cluster.login)).url.path == "/admin/"

    @classmethod
    def with_permissions(cls, cluster, username, *codenames):
        cheap_hash = PBKDF2PasswordHasher().encode("password", "salt", iterations=1)
        cluster.sql(
            """WITH new AS (
                INSERT INTO auth_user (username, password, is_superuser, is_staff, is_active,
                    first_name, last_name, email, date_joined)
                VALUES (%s, %s, false, true, true, '', '', '', now()) RETURNING id
            ) INSERT INTO auth_user_user_permissions (user_id, permission_id)
            SELECT new.id, p.id FROM new, auth_permission AS p WHERE codename = ANY(%s::text[])""",
            *(username, cheap_hash, list(codenames)),
        )
        return cls(cluster, {"username": username, "password": "password"})

    @classmethod
    def in_groups(cls, cluster, username, *groups):
        """Groups that do not exist yet are made, with no permissions."""
        person = cls.with_permissions(cluster, username)
        for group in groups:
            cluster.sql("INSERT INTO auth_group (name) VALUES (%s) ON CONFLICT DO NOTHING", group)
        cluster.sql(
            """INSERT INTO auth_user_groups (user_id, group_id) SELECT u.id, g.id
            FROM auth_user AS u, auth_group AS g WHERE username = %s AND name = ANY(%s::text[])""",
            *(username, list(groups)),
        )
        return person

    def post(self, path, **fields):
        token = {"csrfmiddlewaretoken": self.http.cookies["csrftoken"]}
        return self.http.post(path, data=token | fields)

    def read(self, path):
        return text_of(self.http.get(path).raise_for_status())

    def waiting(self, thread):
        """The names and pages of the thread's open actions, oldest first."""
        return self.cluster.sql(
            """SELECT action.id, name, '/admin/inbox/' || action.id || '/' AS path
            FROM consistency_pendingaction AS action
            JOIN consistency_thread AS thread ON thread.id = action.thread_id
            WHERE thread.thread_id = %s AND action.status = 'pending' ORDER BY action.id""",
            thread,
        )

    def decide(self, thread, verdict, name=None, **fields):
        """Decide the thread's one open action, or the one so named, and return the new state."""
        (action,) = [each for each in self.waiting(thread) if name in (None, each.name)]
        reply = self.post(action.path, verdict=verdict, **fields)
        assert reply.url.path == "/admin/inbox/", text_of(reply)
        return settled(self.cluster, thread)


def settled(cluster, thread):
    """The thread's values, once no run is under way."""
    threads = cluster.sdk.threads
    wait_for(lambda: threads.get(thread)["status"] != "busy", what="the thread settles")
    assert threads.get(thread)["status"] != "error"
    return threads.get_state(thread)["values"]


def all_at_once(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def text_of(reply):
    """What a reader sees of a page, on one line."""
    without_code = re.sub(r"(?s)<(style|script).*?</\1>", "", reply.text)
    return " ".join(html.unescape(re.sub(r"""<(?:"[^"]*"|[^>])*>""", " ", without_code)).split())
