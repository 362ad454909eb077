"""One seed: a thread, and the steps that its customer, its client and two operators take."""

import hashlib
import json
import random
from collections import Counter

from tests.generators.orders.designs import DESIGNS
from tests.generators.orders.oracle import Oracle, Violation
from tests.generators.orders.provider import Payment, Provider

FAULTS = {
    None: 10,
    "decline": 4,
    "lose reply": 1,
    "lose request": 1,
    "hold reply": 1,
    **{f"{what} {when}": 1 for what in ("fail", "ask", "hold") for when in ("before", "after")},
    "fail before": 2,
}
ERRORS = ("", "NotPerformed", "Broken", "OutcomeUnknown")


def payment_in(args):
    return Payment(args["order"], args["cents"] if "cents" in args else args["amount"] * 100)


class Seed:
    def __init__(self, number, office):
        self.number, self.office, self.random = number, office, random.Random(number)
        # A graph with a policy cannot be steered, so less can happen to it.
        weights = [(1 if each.is_governed else 3) * (1 + 2 * each.is_agent) for each in DESIGNS]
        (self.design,) = self.random.choices(DESIGNS, weights)
        self.thread = f"seed-{number}"
        self.path = f"/threads/{self.thread}"
        self.provider = Provider(self.thread, office.folder)
        self.oracle = Oracle(self.design)
        self.steps_left = self.random.randint(5, 10)
        self.log, self.covered = [], Counter()
        # What the last step left: see `Office.look`. Then what the provider saw of that step.
        self.view, self.events, self.seen = None, [], 0
        self.last_step, self.prices, self.rolled_back = None, set(), []
        # Cents by order: of the latest message that ordered anything, and of the very latest.
        self.wish, self.last_message = {}, {}
        # By action: who has approved it, and the edits made to it.
        self.voters, self.edits = {}, {}

    def act(self):
        self.steps_left -= 1
        steps = {step: weight for step, weight in self._choices().items() if weight}
        (step,) = self.random.choices([*steps], [*steps.values()])
        (fault,) = self.random.choices([*FAULTS], [*FAULTS.values()])
        self.provider.fault.write_text(fault or "")
        self.log.append(step.__name__)
        self.covered[step.__name__] += 1
        step()
        self.last_step = step

    def _choices(self):
        view, design = self.view, self.design
        if view is None:
            return {self.order: 1}
        always = {self.deploy: 0 if design.is_agent or not self.oracle.is_in_euros else 2}
        if view.status == "busy":
            return {self.cancel: 2, self.roll_back: 3, self.barge_in: 2 * (not view.has_queue)}
        if view.unknown:
            return always | {self.settle: 12, self.try_too_soon: 1}
        always |= {self.dismiss: bool(view.listed)}
        is_asking = view.kind in ("approval", "tool_batch")
        if is_asking:
            always |= {self.approve: 24, self.approve_edited: 6, self.reject: 3}
        elif view.kind:
            always |= {self.go_on if view.kind == "gate" else self.answer: 8}
        if view.has_queue or (is_asking and design.tie == "pair"):
            return always | {self.try_to_steer: design.is_governed}
        always |= {self.order: 2, self.order_again: 3, self.greet: 2}
        if not view.kind:
            always |= {self.retry: 5 * view.can_retry, self.go_on: 2 * (not view.is_at_rest)}
        if design.is_governed:
            return always | {self.try_to_steer: 1}
        always |= {self.fork: 4, self.regenerate: 2}
        if design.is_agent:
            return always
        # With another node due, a `goto` would start a second order beside the first.
        is_over = view.is_at_rest or any(each.what == "end" for each in self.events)
        return always | {self.edit: 6, self.goto: 4 * (is_over and not is_asking)}

    def judge(self, view):
        """Called once the step has run its course."""
        self.view, self.events = view, self.provider.events()[self.seen :]
        self.seen += len(self.events)
        happened = [f"{each.what} {each.receipt[5:]}".strip() for each in self.events]
        self._say(f"-> {happened} {view.status} {view.error} listed {sorted(view.listed)}")
        self.covered.update(f"({each.what})" for each in self.events)
        is_approval = self.last_step in (self.approve, self.approve_edited)
        # Otherwise a receipt may be an old one that is still in the state.
        has_come_to_pay = is_approval and not (view.error or any("before" in h for h in happened))
        for event in self.events:
            if event.what == "paid":
                self.oracle.sent(Payment.on(event.receipt))
            elif event.what == "receipt":
                self.oracle.saw_receipt(Payment.on(event.receipt), is_replay=has_come_to_pay)
        may_ask_again = is_approval or self.last_step in (self.roll_back, self.barge_in)
        if view.asked and may_ask_again and view.action not in self.voters:
            self.oracle.asked_again([payment_in(args) for args in view.asked])
        if strange := {payment_in(args).cents for args in view.asked} - self.prices:
            raise Violation(f"Operators are asked to approve {strange} cents, which no one named.")
        if view.error == "EffectError" and self._may_be_in_doubt():
            self.covered["(stopped in doubt)"] += 1
        elif view.error not in ERRORS:
            raise Violation(f"The run failed with {view.error}.")
        self.oracle.check(view.listed, view.status, bool(view.unknown))

    def _may_be_in_doubt(self):
        """The cases in which a run stops rather than send. See docs/explanation/going-back.md."""
        is_plain_node = self.design.effect == "node" and not self.design.is_keyed
        has_gone_back = self.covered["edit"] or self.covered["goto"]
        return not self.oracle.is_in_euros or (is_plain_node and has_gone_back)

    # The customer

    def order(self, **options):
        names = "AB"[: self.random.randint(1, 2)] if self.design.is_agent else "A"
        self.wish = {f"{name}{len(self.log)}": self._price() for name in names}
        self._write(self.wish, **options)

    def order_again(self):
        self.oracle.ordered(self.wish, self.rolled_back if self.last_step == self.roll_back else ())
        self._write(self.wish)

    def greet(self, **options):
        self._write({}, **options)

    def barge_in(self):
        strategy = self.random.choice(["interrupt", "rollback"])
        write = self.random.choice([self.order, self.greet])
        self._stopping(lambda: write(multitask_strategy=strategy))

    def regenerate(self):
        inputs = [each for each in self.office.checkpoints(self.thread) if each.source == "input"]
        self._write(self.last_message, checkpoint_id=inputs[-1].checkpoint_id, **self._may_repeat())

    def _write(self, wish, **options):
        self.last_message = wish
        if self.design.is_agent:
            text = " ".join(f"{order}:{cents // 100}" for order, cents in wish.items())
            input = {"messages": [{"role": "user", "content": text or "hello?"}]}
        else:
            input = {"wish": "order" if wish else "hello?"}
            for order, cents in wish.items():
                input |= {"order": order, **self._priced(cents)}
        # A rollback may bring the turn's question back, and the message then waits for that.
        if options.get("multitask_strategy") != "rollback":
            self.oracle.turn_began()
        self._run(input=input, if_not_exists="create", **options)

    # The client

    def go_on(self):
        self.office.api("GET", f"{self.path}/state?select=next")  # It must have seen a gate.
        self._run(**({} if self.design.is_governed else self._may_repeat()))

    def answer(self):
        self._run(command={"resume": {self.view.interrupt_id: True}})

    def retry(self):
        self.office.api("POST", f"{self.path}/runs/{self.view.run}/retry")

    def cancel(self, action="interrupt"):
        path = f"{self.path}/runs/{self.view.run}/cancel?action={action}"
        self._stopping(lambda: self.office.api("POST", path))

    def roll_back(self):
        self.rolled_back = [Payment.on(each.receipt) for each in self.events if each.what == "paid"]
        self.cancel("rollback")

    def _stopping(self, stop):
        # A reply that the provider holds may come only once the run has been told to stop.
        self.provider.fault.write_text("")
        stop()
        self.provider.held.unlink()

    def edit(self):
        if self.random.random() < 0.3:
            body = {"values": self._priced(self._price()), "as_node": "quote"}
        else:
            body = {"values": {"note": f"note {len(self.log)}"}, "as_node": self._early_node()}
            if body["as_node"] == "desk" or self.random.random() < 0.2:
                del body["as_node"]
        self._say(body)
        self.office.api("POST", f"{self.path}/state", body)
        if self.random.random() < 0.7 and (not self.view.asked or "as_node" in body):
            self._say("and go on")
            self.go_on()

    def goto(self):
        self._run(command={"goto": self._early_node()}, **self._may_repeat())

    def fork(self):
        checkpoint = self.random.choice(self.office.checkpoints(self.thread)[-10:])
        self._say(f"from step {checkpoint.step} ({checkpoint.source})")
        if checkpoint.is_latest:
            return self.go_on()
        self.oracle.turn_began()
        return self._run(checkpoint_id=checkpoint.checkpoint_id, **self._may_repeat())

    def try_to_steer(self):
        self._run(command={"goto": "tools" if self.design.is_agent else "quote"}, expect=403)

    def try_too_soon(self):
        self._run(expect=409)

    def deploy(self):
        self.provider.version_2.touch()
        self.oracle.is_in_euros = False

    def _early_node(self):
        nodes = ["desk"] if self.design.nesting == "desk" else ["review", "prepare"]
        return self.random.choice(["quote", *nodes])

    def _may_repeat(self):
        if self.random.random() > 0.15:
            return {}
        self.covered["repeat_effects"] += 1
        self.oracle.repeat_was_chosen()
        return {"repeat_effects": True}

    def _run(self, expect=200, **body):
        self._say({name: body[name] for name in body.keys() - {"if_not_exists", "checkpoint_id"}})
        body["assistant_id"] = self.design.name
        self.office.api("POST", f"{self.path}/runs", body, expect)

    # The operators

    def approve(self, **form):
        view, edits = self.view, self.edits.get(self.view.action, [])
        voters = self.voters.setdefault(view.action, set())
        voters.add(name := "bob" if "ann" in voters else "ann")
        form = {"revision": len(edits), **self._fields(self._shown()), **form}
        self._decide(name, verdict="approve", **form)
        if len(voters) == (2 if self.design.tie == "pair" else 1):
            shown = self._shown()
            self._say(f"action {view.action}: {shown}")
            self.oracle.approved(view.action, [*map(payment_in, shown)], "amount" in shown[0])

    def approve_edited(self):
        first, *others = self._shown()
        field, unit = ("cents", 1) if "cents" in first else ("amount", 100)
        change = {field: self._price(but=payment_in(first).cents) // unit}
        edits = self.edits.setdefault(self.view.action, [])
        edits.append([first | change, *others])
        self.voters[self.view.action] = set()
        # What the page that reviews an edit puts in its form. Rendering it would cost more.
        reviewed = json.dumps([[[0, change]], []], separators=(",", ":"))
        digest = hashlib.sha256(reviewed.encode()).hexdigest()
        self.approve(revision=len(edits) - 1, reviewed=digest)

    def reject(self):
        self._decide("bob", verdict="reject", revision=len(self.edits.get(self.view.action, [])))

    def settle(self):
        paid = {each.key: each.receipt for each in self.provider.events() if each.what == "paid"}
        effect, key = self.view.unknown[0]
        form = {"verdict": "not_done"}
        if receipt := paid.get(key):
            result = {"receipt": receipt} if self.design.effect == "node" else receipt
            form = {"verdict": "done", "answer": json.dumps(result)}
        self._say(form["verdict"])
        self.office.post("ann", f"/admin/effects/{effect}/", form)

    def dismiss(self):
        action = self.random.choice(sorted(self.view.listed))
        self.office.post("ann", f"/admin/unfinished/{action}/", {"reason": "Not wanted."})
        self.oracle.dismissed(action)

    def _decide(self, operator, **form):
        self.office.post(operator, f"/admin/inbox/{self.view.action}/", form)

    def _shown(self):
        return [self.view.asked, *self.edits.get(self.view.action, [])][-1]

    def _fields(self, shown):
        return {
            f"edit-{call}-{number}": value
            for call, args in enumerate(shown)
            for number, value in enumerate(args.values())
        }

    def _price(self, but=None):
        """One of a few, so that an edit may return to an earlier one."""
        cents = self.random.choice([each for each in (300, 500, 700) if each != but])
        self.prices.add(cents)
        return cents

    def _priced(self, cents):
        price = {"amount": cents // 100} if self.oracle.is_in_euros else {"cents": cents}
        return price | {"is_approved": False}

    def _say(self, what):
        self.log[-1] += f" {what}" if what else ""
