"""Which policies govern an action: its own, and those of the rules that match it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from consistency.approvals import conditions
from consistency.approvals.kind import Kind, Proposal
from consistency.approvals.policy import Policy, policy_of
from consistency.base.connections import postgres

# A change of rules waits for the transactions that hold this. They never wait for it in turn,
# since they may have locked actions that it has to mark. Rules are read by a later statement:
# this one's snapshot is from before the lock.
ARE_STEADY = "pg_try_advisory_xact_lock_shared(hashtext('consistency_rule')) AS are_rules_steady"
# `names` are the rule's action and, if that is a node, all that it has been renamed to. With no
# rule there is still one row, for `renamed_groups`.
RULES = """
WITH RECURSIVE renames AS (
    SELECT DISTINCT pair ->> 0 AS was, pair ->> 1 AS became FROM consistency_graphshape,
        jsonb_path_query(description, 'strict $.**.renamed_nodes[*]', silent => true) AS pair
    WHERE graph_id = %(graph_id)s AND generation > 1
), names AS (
    SELECT id, action::text AS name FROM consistency_rule
    WHERE is_active AND graph_id IN ('', %(graph_id)s)
    UNION SELECT id, became FROM names JOIN renames ON was = name
)
SELECT * FROM (
    SELECT coalesce(json_object_agg(former.name, present.name ORDER BY until), '{}')::text
        AS renamed_groups
    FROM consistency_formergroupname AS former JOIN auth_group AS present ON present.id = group_id
    WHERE NOT EXISTS (SELECT FROM auth_group WHERE name = former.name)
) AS always LEFT JOIN (
    consistency_rule
    JOIN (SELECT id, array_agg(name) AS names FROM names GROUP BY id) AS named USING (id)
) ON true ORDER BY id
"""
IS_GOVERNED = """
SELECT FROM consistency_rule WHERE is_active AND graph_id IN ('', %(graph_id)s)
UNION ALL SELECT FROM consistency_graph WHERE graph_id = %(graph_id)s AND has_policy LIMIT 1
"""


@dataclass(frozen=True)
class Rules:
    """A graph's rules as they are now. A new rule governs what is already waiting, too."""

    rows: list[Any]
    # False while one is being saved, which these rows do not show yet.
    are_steady: bool
    # By a name that no group has any more, what the last one that had it is called now.
    renamed_groups: dict[str, str]

    @classmethod
    async def of(cls, graph_id: str, are_steady: bool) -> "Rules":
        """`are_steady` is what `ARE_STEADY` gave, earlier in this transaction."""
        rows = await postgres.fetch(RULES, graph_id=graph_id)
        return cls([row for row in rows if row.id], are_steady, json.loads(rows[0].renamed_groups))

    def policies(self, kind: Kind, edited: Iterable[Proposal] = ()) -> list[Policy]:
        """Each must be met. A rule applies if it matches what was asked, or any edit of it."""
        proposals = [*kind.proposals(), *edited]
        own = [self._with_present_groups(kind.policy)] if kind.policy else []
        return own + [
            policy_of(rule)
            for rule in self.rows
            if any(_matches(rule, proposal, kind.question.nodes) for proposal in proposals)
        ]

    def concern(self, kind: Kind) -> bool:
        """Whether a rule would govern it with some arguments."""
        nodes = kind.question.nodes
        return any(_names(rule, each, nodes) for rule in self.rows for each in kind.proposals())

    def group_now(self, name: str) -> str:
        return self.renamed_groups.get(name, name)

    def _with_present_groups(self, policy: Policy) -> Policy:
        """A rename cannot reach into a graph's code."""
        group = policy.group and self.group_now(policy.group)
        escalate_to = policy.escalate_to and self.group_now(policy.escalate_to)
        return replace(policy, group=group, escalate_to=escalate_to)


async def is_governed(graph_id: str) -> bool:
    """Whether the graph has a rule, or has ever asked under a policy."""
    return bool(await postgres.fetch(IS_GOVERNED, graph_id=graph_id))


def _names(rule: Any, proposal: Proposal, nodes: list[str]) -> bool:
    return rule.action in ("", proposal.name) or any(node in rule.names for node in nodes)


def _matches(rule: Any, proposal: Proposal, nodes: list[str]) -> bool:
    if not _names(rule, proposal, nodes):
        return False
    return not rule.field or conditions.holds(
        rule.field, rule.comparison, rule.value, proposal.args
    )
