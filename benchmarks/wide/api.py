"""Every route of the API. A name starts with the method and the path as the schema has them."""

import uuid
from functools import partial

from benchmarks.wide.examples import booking, failed_delivery
from benchmarks.wide.seeding import SEEDED_CHAT
from benchmarks.wide.stopwatch import assert_all_timed, having, length

FIVE_NODES = {"assistant_id": "chain5", "input": {"n": 0}}
YEARLY = FIVE_NODES | {"schedule": "0 0 1 1 *"}
ENDED = having("event: end")
PENDING = {"status": "pending"}


def call(site, route, expected, body=None, *, note="", ids={}, **options):  # noqa: B006
    """`ids`, and what `given` returns, fill in the path. A `body` that is a function gets them."""
    method, path = route.split()

    def act(**given):
        names = ids | given
        content = body(names) if callable(body) else body
        reply = site.cluster.http.request(method, path.format(**names), json=content, timeout=600)
        assert reply.is_success, f"{route}: {reply.status_code} {reply.text}"
        is_json = reply.content and "json" in reply.headers["content-type"]
        return reply.json() if is_json else reply.text

    return site.time(f"{route}  {note}", act, expected, **options)


def time_routes(site):
    for part in (_health, _assistants, _searches, _threads, _runs, _crons, _store):
        part(site, partial(call, site))
    paths = site.cluster.http.get("/openapi.json").raise_for_status().json()["paths"]
    routes = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    timed = {name.partition("  ")[0].partition("?")[0] for name in site.timings}
    assert_all_timed(routes, timed)


def _health(site, call):
    call("GET /ok", {"ok": True})
    call("GET /ready", {"ready": True})
    call("GET /info", having("version"))
    call("GET /metrics", having("interlock_queued_runs"))
    call("GET /openapi.json", having("paths"))


def _assistants(site, call):
    def used():
        assistant = site.sdk.assistants.create("chain5")["assistant_id"]
        site.run(assistant, {"n": 0})
        return {"assistant_id": assistant}

    one, nested = "/assistants/{assistant_id}", {"graph_id": "nested"}
    own = partial(call, ids=call("POST /assistants", nested, nested) | {"namespace": "s0"})
    own(f"GET {one}", nested)
    own(f"PATCH {one}", {"name": "new"}, {"name": "new"})
    own(f"POST {one}/versions", length(4), {})
    own(f"POST {one}/latest", {"version": 1}, {"version": 1})
    own(f"GET {one}/subgraphs", length(3))
    own(f"GET {one}/subgraphs/{{namespace}}", length(1))
    for graph in ("writing", "support"):
        example = partial(call, note=graph, ids={"assistant_id": graph})
        example(f"GET {one}/graph?xray=true", {"nodes": lambda nodes: len(nodes) > 3})
        example(f"GET {one}/schemas", {"graph_id": graph})
    call("POST /assistants/search", length(10), {})
    call("POST /assistants/search", length(1), {"metadata": {"n": 7}}, note="by metadata")
    call("POST /assistants/search", length(10), {"name": "seed", "sort_by": "name"}, note="by name")
    call("POST /assistants/count", site.threads // 10, {"graph_id": "chat"})
    call(f"DELETE {one}?delete_threads=true", "", given=used)


def _searches(site, call):
    search, total = partial(call, "POST /threads/search"), site.sdk.threads.count()
    search(length(10), {})
    search(length(1), {"metadata": {"customer": "c700"}}, note="by metadata")
    search(length(1), {"values": {"n": 700}}, note="by values")
    search(length(10), {"metadata": {"graph_id": "chat"}}, note="by graph")
    search([], {"metadata": {"assistant_id": str(uuid.uuid4())}}, note="by assistant")
    search(length(5), {"status": "error", "limit": 5}, note="by status")
    search(length(len(site.real)), {"ids": list(site.real.values())}, note="by ids")
    chats = {"metadata": {"graph_id": "chat"}, "limit": 100, "offset": 10}
    search(
        lambda found: sum(bool(each["values"]) for each in found) == 100, chats, note="100 states"
    )
    search(length(10), {"sort_by": "updated_at"}, note="sorted by last change")
    search(length(10), {"offset": total - 10}, note="last page")
    search(length(400), {"limit": 400, "select": ["thread_id"]}, note="400 ids")
    call("POST /threads/count", total, {})


def _threads(site, call):
    def ran():
        return site.ids_of(site.run("chain5", {"n": 0}))

    def pruning(strategy):
        return lambda ids: {"thread_ids": [ids["thread_id"]], "strategy": strategy}

    one, tagged = "/threads/{thread_id}", {"metadata": {"tag": 1}}
    call("POST /threads", {"status": "idle"}, {})
    call(f"PATCH {one}", tagged, tagged, given=ran)
    call(f"POST {one}/state", having("checkpoint"), {"values": {"n": 9}}, given=ran)
    call("POST /threads/prune", {"pruned_count": 1}, pruning("delete"), given=ran)
    checkpoint = {"checkpoint": having("checkpoint_id"), "values": bool}
    threads = site.real | {"booking": site.run("booking", booking()), "seeded": SEEDED_CHAT}
    for graph in ("booking", "seeded", "chat", "long"):
        thread = threads[graph]
        ids = site.ids_of(thread)
        on = partial(call, note=graph, ids=ids)
        on(f"GET {one}", {"thread_id": thread, "values": bool})
        on(f"GET {one}/state", checkpoint)
        on(f"GET {one}/state/{{checkpoint_id}}", checkpoint)
        at = {"checkpoint": {"checkpoint_id": ids["checkpoint_id"]}}
        on(f"POST {one}/state/checkpoint", at, at)
        on(f"POST {one}/history", length(3), {"limit": 3})
        if graph != "booking":  # Its policy forbids these while it waits.
            copy = partial(site.sdk.threads.copy, thread)
            on(f"POST {one}/copy", {"values": bool})
            on("POST /threads/prune", {"pruned_count": 1}, pruning("keep_latest"), given=copy)
            on(f"DELETE {one}", "", given=copy)


def _runs(site, call):
    def new():
        return {"thread_id": site.cluster.new_thread()}

    def delayed():
        return site.sdk.runs.create(site.cluster.new_thread(), after_seconds=3600, **FIVE_NODES)

    def finished():
        run = site.sdk.runs.create(site.cluster.new_thread(), stream_resumable=True, **FIVE_NODES)
        site.sdk.runs.join(run["thread_id"], run["run_id"])
        return run

    def follow_thread(thread_id, **_):
        for event in site.sdk.threads.join_stream(thread_id, last_event_id="-"):
            if event.data == {"n": 5}:
                return event.event
        return None

    def by_ids(run):
        return {"thread_id": run["thread_id"], "run_ids": [run["run_id"]]}

    runs, one = "/threads/{thread_id}/runs", "/threads/{thread_id}/runs/{run_id}"
    for path, given in ((runs, new), ("/runs", dict)):
        call(f"POST {path}/wait", {"n": 5}, FIVE_NODES, given=given)
        call(f"POST {path}/stream", ENDED, FIVE_NODES, given=given)
        call(f"POST {path}", PENDING, FIVE_NODES, given=given)
    call("POST /runs/batch", length(10), [FIVE_NODES] * 10, note="10 runs")
    site.wait_until_quiet()
    call(f"GET {runs}", length(1), given=finished)
    call(f"GET {one}", {"status": "success"}, given=finished)
    call(f"GET {one}/join", {"n": 5}, given=finished)
    call(f"GET {one}/stream", ENDED, given=finished)
    site.time("GET /threads/{thread_id}/stream", follow_thread, "values", given=finished)
    call(f"DELETE {one}", "", given=finished)
    call(f"POST {one}/cancel", "", given=delayed)
    call("POST /runs/cancel", "", by_ids, given=delayed)
    call(f"POST {one}/retry", PENDING, given=lambda: failed_delivery(site))


def _crons(site, call):
    def made():
        return site.sdk.crons.create(**YEARLY)

    scheduled, off = {"next_run_date": bool}, {"enabled": False}
    thread = {"thread_id": site.cluster.new_thread()}
    call("POST /runs/crons", scheduled, YEARLY)
    call("POST /threads/{thread_id}/runs/crons", scheduled, YEARLY, ids=thread)
    call("POST /runs/crons/search", length(10), {})
    call("POST /runs/crons/search", length(3), thread, note="by thread")
    call("POST /runs/crons/search", length(1), {"metadata": {"n": 7}}, note="by metadata")
    call("POST /runs/crons/count", site.threads // 10 + 7, {})
    call("PATCH /runs/crons/{cron_id}", off, off, given=made)
    call("DELETE /runs/crons/{cron_id}", "", given=made)


def _store(site, call):
    def stored():
        site.sdk.store.put_item(*address.values(), {"n": 0})
        return {}

    def search(note, found, **body):
        call("POST /store/items/search", {"items": length(found)}, body, note=note)

    def namespaces(note, found, **body):
        call("POST /store/namespaces", {"namespaces": length(found)}, body, note=note)

    address = {"namespace": ["notes"], "key": "first"}
    call("PUT /store/items", "", address | {"value": {"n": 0}})
    call("GET /store/items?namespace=notes&key=first", {"value": {"n": 0}})
    call("DELETE /store/items", "", address, given=stored)
    search("all", 10)
    search("one user's", 10, namespace_prefix=["users", "u7"])
    search("all users'", 10, namespace_prefix=["users"])
    search("by value", 1, filter={"n": 7})
    search("by range", 7, filter={"n": {"$lte": 7}})
    namespaces("", 100)
    namespaces("top level", 1, max_depth=1)
    namespaces("by suffix", 1, suffix=["u7"])
