"""What is timed. Every result is checked."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.api import check
from benchmarks.graphs import FAN_OUT, LARGE, TOKENS, noise
from benchmarks.measuring import measure

# All that Aegra returns of a thread.
WITHOUT_STATE = ["thread_id", "status", "metadata", "created_at", "updated_at"]


@dataclass(frozen=True)
class Workload:
    title: str
    # Which of the measured figures is compared.
    figure: str
    play: Callable
    # Not run on Aegra.
    is_own: bool = False
    # How many times as fast as Aegra it should be.
    gain: float | None = 2
    # The most that some of its figures may be.
    limits: dict[str, float] = field(default_factory=dict)


def repeated(operation, count, clients=1):
    return lambda system: measure(system, operation, count, clients)


def counting(graph, steps):
    async def operation(api, number):
        values = await api.run(await api.thread(), graph, input={"n": number})
        check(values == {"n": number + steps}, values)

    return operation


async def approve(api, number):
    thread = await api.thread()
    paused = await api.run(thread, "approve", input={"amount": number})
    check(paused.get("log") == ["prepared"] and "decision" not in paused, paused)
    check(
        [each["value"] for each in paused.get("__interrupt__", [])] == [{"amount": number}], paused
    )
    values = await api.run(thread, "approve", command={"resume": "yes"})
    check(values.get("log") == ["prepared", f"executed:{number}:yes"], values)


async def tokens(api, number):
    asked = {"messages": [{"role": "user", "content": str(number)}]}
    events = api.events(await api.thread(), "tokens", "messages-tuple", input=asked)
    text = "".join([chunk["content"] async for chunk, _ in events])
    check(text.split() == [f"{number}.{n}" for n in range(TOKENS)], text)


async def fan_out(api, number):
    values = await api.run(await api.thread(), "fan_out", input={"n": number})
    check(values.get("results") == [number + n for n in range(FAN_OUT)], values)


async def large(api, number):
    events = api.events(await api.thread(), "large", "updates", input={"n": number})
    updates = [update async for update in events]
    check(updates[-1:] == [{"measure": {"n": LARGE}}], len(updates))


class Chat:
    def __init__(self, thread, graph="chat"):
        self.thread, self.graph, self.said = thread, graph, []

    def next_input(self):
        text = noise(f"{self.thread}:{len(self.said)}")
        self.said += [text, noise(text)]
        return {"messages": [{"role": "user", "content": text, "id": str(uuid.uuid4())}]}

    def check(self, values):
        contents = [message["content"] for message in values.get("messages", [])]
        check(contents == self.said, f"{len(contents)} messages")

    async def turn(self, api, _):
        self.check(await api.run(self.thread, self.graph, input=self.next_input()))

    async def quiet_turn(self, api, _):
        async for update in api.events(self.thread, self.graph, "updates", input=self.next_input()):
            check(update["reply"]["messages"][0]["content"] == self.said[-1], update)

    async def state(self, api, _):
        self.check((await api.call("GET", f"/threads/{self.thread}/state"))["values"])

    async def history(self, api, _):
        states = await api.call("POST", f"/threads/{self.thread}/history", {"limit": 10})
        check(len(states) == 10, len(states))
        self.check(states[0]["values"])


def chatting(turns, turn, graph="chat"):
    async def play(system):
        chat, before = Chat(await system.api.thread(), graph), system.stored_bytes()
        figures = await measure(system, lambda api, n: turn(chat, api, n), turns)
        await chat.state(system.api, 0)
        return figures | {"stored_mb": (system.stored_bytes() - before) / 1e6}

    return play


def reading(read, count):
    async def play(system):
        chat = Chat(await system.api.thread())
        await measure(system, chat.turn, 20)
        return await measure(system, lambda api, n: read(chat, api, n), count)

    return play


async def first_readings(system):
    chats = []

    async def fill(api, _):
        chat = Chat(await api.thread())
        chat.said = [noise(f"{chat.thread}:{n}") for n in range(38)]
        earlier = [{"role": "user", "content": text} for text in chat.said]
        messages = earlier + chat.next_input()["messages"]
        chat.check(await api.run(chat.thread, "chat", input={"messages": messages}))
        chats.append(chat)

    await measure(system, fill, 40)
    return await measure(system, lambda api, n: chats[n].state(api, n), len(chats))


def searching(**options):
    async def play(system):
        batch = str(uuid.uuid4())
        body = {"metadata": {"batch": batch}, "limit": 20} | ({} if system.is_peer else options)

        async def fill(api, number):
            await api.run(await api.thread(batch=batch), "chain5", input={"n": number})

        async def find(api, _):
            found = await api.call("POST", "/threads/search", body)
            check([each["metadata"]["batch"] for each in found] == [batch] * 20, found)

        await measure(system, fill, 30, 8)
        return await measure(system, find, 100)

    return play


async def endurance(system):
    stages = [await measure(system, counting("chain5", 5), 5000, 16) for _ in range(10)]
    return stages[-1] | {"mb_gained_after_5000": stages[-1]["mb"] - stages[0]["mb"]}


IN_FLIGHT = {"seconds": 5, "worker_mb": 400}
chain5 = counting("chain5", 5)
WORKLOADS = {
    "chain": Workload("Five-node run, 16 clients", "per_s", repeated(chain5, 200, 16), gain=3),
    "approve": Workload(
        "Pause and resume, 16 clients", "per_s", repeated(approve, 120, 16), gain=3
    ),
    "latency": Workload("Five-node run, 1 client", "p50_ms", repeated(chain5, 50)),
    "waiting": Workload(
        "200 runs of three 1 s nodes",
        "seconds",
        repeated(counting("slow", 3), 200, 200),
        gain=None,
        limits=IN_FLIGHT,
    ),
    "blocking": Workload(
        "The same, blocking",
        "seconds",
        repeated(counting("blocking", 3), 200, 200),
        True,
        limits=IN_FLIGHT,
    ),
    "chat": Workload("Turn 200 of a chat", "last_ms", chatting(200, Chat.turn)),
    "tokens": Workload(f"Streaming {TOKENS:,} tokens", "p50_ms", repeated(tokens, 5)),
    "fan_out": Workload(f"Fan-out to {FAN_OUT} tasks", "p50_ms", repeated(fan_out, 5)),
    "large": Workload("Five steps on a 5 MB state", "p50_ms", repeated(large, 5)),
    "subgraphs": Workload(
        "Three subgraphs of three nodes", "p50_ms", repeated(counting("nested", 9), 20)
    ),
    "state": Workload("Reading a state of 40 messages again", "p50_ms", reading(Chat.state, 100)),
    "first_state": Workload("The same, on a thread not read before", "p50_ms", first_readings),
    "history": Workload(
        "Reading its last ten checkpoints again", "p50_ms", reading(Chat.history, 30)
    ),
    "search": Workload("Searching threads, 20 found", "p50_ms", searching(select=WITHOUT_STATE)),
    "search_state": Workload("The same, with each thread's state", "p50_ms", searching(), True),
    "tasks": Workload(
        "Ten tasks of the functional API", "p50_ms", repeated(counting("tasks", 10), 20), gain=None
    ),
    "delta": Workload(
        "Turn 50 on a DeltaChannel", "last_ms", chatting(50, Chat.turn, "chat_delta"), gain=None
    ),
    "transcript": Workload(
        "Turn 50 on a TranscriptChannel",
        "last_ms",
        chatting(50, Chat.turn, "chat_transcript"),
        is_own=True,  # Aegra returns only part of such a thread's state.
    ),
    "plain": Workload("Ten nodes, 1 client", "p50_ms", repeated(counting("plain", 10), 50), True),
    "pure": Workload(
        "The same, eight of them pure", "p50_ms", repeated(counting("pure", 10), 50), True
    ),
}
# Only when named.
LONG = {
    "growth": Workload("2,000 turns of a chat", "stored_mb", chatting(2000, Chat.quiet_turn), True),
    "endurance": Workload(
        "50,000 runs", "mb", endurance, True, limits={"mb_gained_after_5000": 20}
    ),
}
