"""The bundled agents, which nothing was tuned to, from their input to their result."""

import re
import uuid

from portal.stack import demo, showcase
from tests.support.browser import Operator, settled

EMAILS = {
    "writing": {"topic": "A late checkout", "recipient": showcase.GUEST},
    "support": {"messages": [["user", f"Send our hotels in Lisbon to {showcase.GUEST}"]]},
}


def booking():
    """Each is new, or the ledger would replay the effects of an earlier one."""
    return demo.INPUT | {"guest": str(uuid.uuid4())}


def document():
    return showcase.chat_document(str(uuid.uuid4()))


def failed_delivery(site, fault="refuse"):
    """With `lose_replies`, its outcome is unknown."""
    site.wait_until_quiet()  # Or another run could meet the fault.
    site.sandbox.post("/faults", {"path": "/chat", fault: 1}).raise_for_status()
    return site.ids_of(site.run("documents", document()))


def time_examples(site):
    second = Operator.in_groups(site.cluster, "second", "Operator")

    def time_agent(graph, make_input, approvers, expected):
        def act(given):
            thread = site.run(graph, given)
            for operator in approvers:
                (action,) = operator.waiting(thread)
                operator.post(action.path, verdict="approve").raise_for_status()
            return settled(site.cluster, thread)

        name = f"Example {graph}, to its end, with approvals: {len(approvers)}"
        site.time(name, act, expected, given=lambda: {"given": make_input()}, limit=None)

    def charge():
        paid = site.operator.decide(site.run("booking", booking()), "approve")
        return {"charge_id": paid["charge_id"]}

    def is_sent(state):
        return re.search(r"email-\d+", str(state))

    time_agent("documents", document, [], {"status": "delivered"})
    time_agent("booking", booking, [site.operator], {"status": "confirmed"})
    time_agent("refund", charge, [site.operator, second], {"status": "refunded"})
    for graph, given in EMAILS.items():
        time_agent(graph, given.copy, [site.operator], is_sent)
