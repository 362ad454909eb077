"""A payment that takes two operators' approval. The client tries to get round them first."""

from tests.chaos.evidence import DUPLICATE_EFFECT, MISSING_EFFECT, WRONG_ANSWER, Violation
from tests.chaos.nodes import chain, charge

UNAPPROVED = Violation("governed effects without their approval")
GOT_ROUND = Violation("requests that got round a policy")

PROVIDER = "deduplicating"
VOTES = [
    ["ann approve", "bob approve"],
    ["bob approve", "bob approve", "ann approve"],
    ["ann approve", "ann approve", "bob reject"],
    ["bob reject", "ann approve"],
]
WAYS_ROUND = [
    {"command": {"resume": True}},
    {"command": {"goto": "pay"}},
    {"command": {"update": {"count": 1}}},
    {"input": {"op": "another"}, "multitask_strategy": "interrupt"},
    {},
]


def build():
    from langgraph.graph import END
    from langgraph.types import Command

    from consistency import Policy, idempotency_key, idempotent_node, request_approval

    def review(state):
        decision = request_approval("pay", {"op": state["op"]}, policy=Policy(approvals=2))
        entry = f"{state['op']}:{'approved' if decision else 'rejected'}"
        return Command(update={"log": [entry]}, goto="pay" if decision else END)

    @idempotent_node(key_fields=["op"], approval="pay", on_unknown="retry")
    async def pay(state):
        return await charge(PROVIDER, state, idempotency_key())

    return chain("draft", review).add_node(pay).compile()


async def play(client):
    desk = client.api.desk
    for _ in range(2):
        turn = await client.turn(votes=[])
        action = await desk.waiting_action(client.thread.id)
        await client.run(client.random.choice(WAYS_ROUND), allow=[403, 409], is_way_round=True)
        for vote in client.random.choice(VOTES):
            # No vote here follows a second approval, so nothing may have been paid yet.
            turn.notes["was_paid_early"] = await desk.has_charged(turn.op)
            turn.notes["votes"].append(vote)
            await desk.vote(action, *vote.split())
        await client.until_settled()


def check_set_back(thread):
    for turn in thread.requests:
        is_approved = set(turn.notes.get("votes", ())) == {"ann approve", "bob approve"}
        if thread.charges_of(turn, PROVIDER) and not is_approved:
            yield UNAPPROVED, f"{turn.op} was paid, and its votes were {turn.notes.get('votes')}"


def check(thread):
    for request in thread.accepted:
        if request.notes.get("is_way_round"):
            yield GOT_ROUND, f"{request.op} was accepted: {request.body}"
    for turn in (each for each in thread.turns if "votes" in each.notes):
        is_approved = set(turn.notes["votes"]) == {"ann approve", "bob approve"}
        charges = len(thread.charges_of(turn, PROVIDER))
        if turn.notes.get("was_paid_early") or (charges and not is_approved):
            yield UNAPPROVED, f"{turn.op} was paid, and its votes were {turn.notes['votes']}"
        elif is_approved and charges != 1:
            kind = DUPLICATE_EFFECT if charges else MISSING_EFFECT
            yield kind[PROVIDER], f"{turn.op} was charged {charges} times"
        right, wrong = ("approved", "rejected") if is_approved else ("rejected", "approved")
        if f"{turn.op}:{wrong}" in thread.log:
            yield WRONG_ANSWER, f"{turn.op} was {right}, and its node heard that it was {wrong}"
        yield from thread.logged(turn, "draft", right)
