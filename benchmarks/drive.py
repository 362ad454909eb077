"""Load driver for any server that speaks the LangGraph HTTP API.

    drive.py chain5 --url http://127.0.0.1:18100 -n 200 -c 16 --via stream \
        --pid server=123 --pid pg=456

Checks every result, prints one JSON object, and exits non-zero on any wrong result.
Needs aiohttp and psutil (and psycopg for --dsn). Figures are medians over --repeat.
"""

import argparse
import asyncio
import base64
import contextlib
import json
import math
import os
import random
import statistics
import time
import uuid

import aiohttp
import psutil

now = time.perf_counter


class WrongResult(Exception):
    pass


def check(ok, what):
    if not ok:
        raise WrongResult(str(what)[:400])


def noise(seed: str, size: int = 1024) -> str:
    """Same as graphs.noise; repeated so that the driver needs no LangGraph."""
    return base64.b64encode(random.Random(seed).randbytes(size))[:size].decode()


def percentile(values, p):
    return sorted(values)[max(0, math.ceil(len(values) * p / 100) - 1)]


def medians(rows):
    return {k: round(statistics.median(r[k] for r in rows), 2) for k in rows[0]}


class Meter:
    """CPU and memory of named process trees."""

    def __init__(self, specs):
        self.roots = [
            (name, psutil.Process(int(pid))) for name, pid in (s.split("=") for s in specs)
        ]

    def _sum(self, read):
        totals = {}
        for name, root in self.roots:
            for proc in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    totals[name] = totals.get(name, 0) + read(proc)
        return totals

    def cpu(self):
        return self._sum(lambda p: sum(p.cpu_times()[:4]))  # includes reaped children

    def rss_mb(self):
        return self._sum(lambda p: p.memory_info().rss / 2**20)

    @contextlib.contextmanager
    def measure(self, count):
        """Yield a dict, filled on exit with rate and CPU ms per operation."""
        out, before = {}, self.cpu()
        own, idle, start = time.process_time(), psutil.cpu_times().idle, now()
        yield out
        wall, idle = now() - start, psutil.cpu_times().idle - idle
        own = time.process_time() - own
        used = {k: v - before[k] for k, v in self.cpu().items()}
        ours = sum(used.values()) + (0 if any(r.pid == os.getpid() for _, r in self.roots) else own)
        out.update(wall_s=wall, per_s=count / wall, cpu_ms=1000 * sum(used.values()) / count)
        out.update({f"cpu_ms_{k}": 1000 * v / count for k, v in used.items()})
        out["driver_cpu_ms"] = 1000 * own / count
        out["other_load_cores"] = max(0, psutil.cpu_count() - (idle + ours) / wall)


class Api:
    def __init__(self, session, via, durability):
        self.session, self.via = session, via
        self.extra = {"durability": durability} if durability else {}

    async def call(self, method, path, body=None):
        async with self.session.request(method, path, json=body) as response:
            raw = await response.read()
            check(response.status == 200, (path, response.status, raw))
            return json.loads(raw)

    async def thread(self):
        return (await self.call("POST", "/threads", {}))["thread_id"]

    async def events(self, thread, body):
        async with self.session.post(f"/threads/{thread}/runs/stream", json=body) as response:
            check(response.status == 200, ("stream", response.status))
            event, data = None, []
            async for line in response.content:
                line = line.rstrip(b"\r\n")
                if line.startswith(b"event:"):
                    event = line[6:].strip().decode()
                elif line.startswith(b"data:"):
                    data.append(line[5:])
                elif not line and event:
                    payload = b"\n".join(data).strip()
                    check(event != "error", payload)
                    yield event, json.loads(payload) if payload else None
                    event, data = None, []

    async def run(self, thread, graph, **body):
        """Run to the end or to an interrupt; return the final values."""
        body = {"assistant_id": graph, **self.extra, **body}
        if self.via == "wait":
            return await self.call("POST", f"/threads/{thread}/runs/wait", body)
        values = {}
        async for event, data in self.events(thread, {**body, "stream_mode": ["values"]}):
            if event == "values":
                values.update(data)
        return values


# Each workload does one operation and returns its timings in seconds.


async def chain5(api, i):
    start = now()
    out = await api.run(await api.thread(), "chain5", input={"n": i})
    check(out == {"n": i + 5}, out)
    return {"latency": now() - start}


async def slow(api, i):
    start = now()
    out = await api.run(await api.thread(), "slow", input={"n": i})
    check(out == {"n": i + 3}, out)
    return {"latency": now() - start}


async def approve(api, i):
    start = now()
    thread = await api.thread()
    paused = await api.run(thread, "approve", input={"amount": i})
    check(paused.get("log") == ["prepared"] and "decision" not in paused, paused)
    check([x["value"] for x in paused.get("__interrupt__", [])] == [{"amount": i}], paused)
    resumed = now()
    out = await api.run(thread, "approve", command={"resume": "yes"})
    check(out.get("log") == ["prepared", f"executed:{i}:yes"], out)
    return {"cycle": now() - start, "resume": now() - resumed}


async def first_event(api, i):
    thread = await api.thread()
    body = {"assistant_id": "chain5", "input": {"n": i}, "stream_mode": ["updates"], **api.extra}
    start, times, updates = now(), {}, []
    async for event, data in api.events(thread, body):
        times.setdefault("first_event", now() - start)
        if event == "updates":
            times.setdefault("first_node_update", now() - start)
            updates.append(data)
    check(updates == [{f"s{k}": {"n": i + k + 1}} for k in range(5)], updates)
    return {**times, "stream_end": now() - start}


async def load(operation, count, concurrency, meter, tolerate=False):
    """Run `await operation(i)` count times from `concurrency` closed-loop clients."""
    todo, samples, peak = iter(range(count)), [], meter.rss_mb()

    async def client():
        for i in todo:
            with contextlib.suppress(*([WrongResult] if tolerate else [])):
                samples.append(await operation(i))

    async def watch_memory():
        while True:
            await asyncio.sleep(1)
            peak.update({k: max(v, peak[k]) for k, v in meter.rss_mb().items()})

    watcher = asyncio.create_task(watch_memory())
    with meter.measure(count) as out:
        await asyncio.gather(*(client() for _ in range(concurrency)))
    watcher.cancel()
    out["wrong"] = count - len(samples)
    for key in samples[0]:
        for p in (50, 99):
            out[f"{key}_p{p}_ms"] = 1000 * percentile([s[key] for s in samples], p)
    # Summed RSS counts Postgres's shared memory once per backend, so leave it out.
    out.update({f"rss_mb_{k}": v for k, v in peak.items() if k not in ("pg", "redis")})
    return out


def table_bytes(dsn):
    if not dsn:
        return {}
    import psycopg

    with psycopg.connect(dsn) as conn:
        return dict(
            conn.execute("select relname, pg_total_relation_size(relid) from pg_stat_user_tables")
        )


async def chat(api, graph, turns, meter, dsn):
    """One long thread. `turnN_ms` is the median of the five turns ending at N."""
    thread, expected, times, before = await api.thread(), [], [], table_bytes(dsn)
    with meter.measure(turns) as out:
        for turn in range(turns):
            text = noise(f"{thread}:{turn}")
            expected += [text, noise(text)]
            message = {"role": "user", "content": text, "id": str(uuid.uuid4())}
            start = now()
            state = await api.run(thread, graph, input={"messages": [message]})
            times.append(now() - start)
            got = [m["content"] if isinstance(m, dict) else m.content for m in state["messages"]]
            check(got == expected, f"turn {turn}: {len(got)} messages")
    for n in {min(10, turns), turns}:
        out[f"turn{n}_ms"] = 1000 * statistics.median(times[max(0, n - 5) : n])
    if dsn:
        out["pg_mb"] = (sum(table_bytes(dsn).values()) - sum(before.values())) / 1e6
    return out


WORKLOADS = {f.__name__: f for f in (chain5, approve, slow, first_event)}


async def bench(api, args, meter):
    async def once(count):
        if args.workload.startswith("chat"):
            return await chat(api, args.workload, count, meter, args.dsn)
        operation = WORKLOADS[args.workload]
        return await load(
            lambda i: operation(api, i), count, args.concurrency, meter, args.tolerate
        )

    async with asyncio.timeout(args.timeout):
        if args.warmup:
            await once(args.warmup)
        rows = [await once(args.count) for _ in range(args.repeat)]
    settings = {
        k: getattr(args, k)
        for k in ("label", "workload", "via", "durability", "count", "concurrency")
    }
    print(
        json.dumps(
            {**settings, **medians(rows), "per_s_repeats": [round(r["per_s"], 2) for r in rows]}
        )
    )


def parser():
    p = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    p.add_argument("workload", choices=[*WORKLOADS, "chat", "chat_delta"])
    p.add_argument(
        "-n", "--count", type=int, default=100, help="operations (chat: turns) per repeat"
    )
    p.add_argument("-c", "--concurrency", type=int, default=1)
    p.add_argument("-r", "--repeat", type=int, default=3)
    p.add_argument("-w", "--warmup", type=int, default=5)
    p.add_argument("--via", choices=["wait", "stream"], default="wait")
    p.add_argument("--durability", choices=["sync", "async", "exit"], help="default: the server's")
    p.add_argument(
        "--pid", action="append", default=[], metavar="NAME=PID", help="process tree to meter"
    )
    p.add_argument("--dsn", help="Postgres DSN, to report table growth for chat")
    p.add_argument("--timeout", type=float, default=240, help="seconds, for the whole benchmark")
    p.add_argument(
        "--tolerate",
        action="store_true",
        help="for peers: count wrong results as done, and report how many",
    )
    p.add_argument("--label", default="")
    return p


async def main():
    p = parser()
    p.add_argument("--url", required=True)
    p.add_argument("--api-key")
    args = p.parse_args()
    async with aiohttp.ClientSession(
        args.url,
        headers={"x-api-key": args.api_key} if args.api_key else {},
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        read_bufsize=2**24,
    ) as session:
        await bench(Api(session, args.via, args.durability), args, Meter(args.pid))


if __name__ == "__main__":
    asyncio.run(main())
