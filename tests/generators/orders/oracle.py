"""What must hold of one thread, from what people did and what the provider recorded.

It imports nothing from the product.
"""

from dataclasses import dataclass, field

from tests.generators.orders.provider import Payment


class Violation(Exception):
    pass


@dataclass
class Approval:
    action: int
    payments: list[Payment]
    # Those that have not been made, or replayed, since.
    owed: set[Payment] = field(default_factory=set)
    is_in_euros: bool = True
    is_turn_over: bool = False
    # It was dismissed, or its question was asked again.
    is_void: bool = False
    # Its entry may stay although it is paid. See `Oracle._made`.
    may_stay: bool = False


class Oracle:
    def __init__(self, design):
        self.design = design
        self.approvals = []
        self.paid = set()
        # Those that no one has asked for again since they were made.
        self.closed = set()
        self.is_in_euros = True

    def approved(self, action, payments, is_in_euros):
        self.approvals.append(Approval(action, payments, set(payments), is_in_euros))

    def asked_again(self, payments):
        last = self.approvals[-1:]
        for approval in (each for each in last if each.payments[0].order == payments[0].order):
            approval.is_void |= not approval.is_turn_over

    def dismissed(self, action):
        next(each for each in self.approvals if each.action == action).is_void = True

    def turn_began(self):
        for approval in self.approvals:
            approval.is_turn_over = True

    def ordered(self, orders, but=()):
        """The customer wants these once more. `but` are the payments of a rolled-back turn."""
        self._reopen({each for each in self.closed if each.order in orders} - {*but})

    def repeat_was_chosen(self):
        self._reopen(set(self.closed))

    def _reopen(self, payments):
        # No migration converts a call's arguments, so in cents it has another key.
        has_new_keys = self.design.effect == "call" and not self.is_in_euros
        if has_new_keys or not self.design.is_keyed:
            self.closed -= payments

    def sent(self, payment):
        if not any(payment in each.payments for each in self.approvals):
            raise Violation(f"{payment} was sent, and no one had approved it.")
        if payment in self.closed:
            raise Violation(f"{payment} was sent twice, and no one had asked for that.")
        self.closed.add(payment)
        self.paid.add(payment)
        self._made(payment)

    def saw_receipt(self, payment, is_replay):
        if payment not in self.paid:
            raise Violation(f"The graph has a receipt for {payment}, which was never made.")
        if is_replay:
            self._made(payment)

    def _made(self, payment):
        last = next(each for each in self.approvals[::-1] if payment in each.payments)
        for approval in (each for each in self.approvals if payment in each.owed):
            approval.owed.remove(payment)
            # Nothing tells that a later call in cents is the one that was approved in euros,
            is_converted = approval.is_in_euros and not self.is_in_euros
            # or which effect of a fork carries out an approval that names none.
            is_untied = self.design.tie == "loose" and approval.is_turn_over and approval is last
            approval.may_stay = is_converted or is_untied

    def check(self, listed, status, has_unknown):
        """`listed` are the actions on /admin/unfinished/."""
        if strays := listed - {each.action for each in self.approvals}:
            raise Violation(f"Action {min(strays)} is listed, and was never approved.")
        for each in self.approvals:
            if each.action in listed:
                if each.is_void:
                    raise Violation(f"{each} is listed, though dismissed or asked again.")
                if not (each.owed or each.may_stay or has_unknown or status == "busy"):
                    raise Violation(f"{each} is both done and listed.")
            elif each.owed - self.paid and not each.is_void:
                may_yet_be_done = status in ("busy", "interrupted") and not each.is_turn_over
                if not may_yet_be_done:
                    raise Violation(f"{each} is neither done nor listed.")
