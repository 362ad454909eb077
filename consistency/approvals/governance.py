"""Which policies govern an action: its own, and those of the rules that match it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from consistency.approvals import conditions
from consistency.approvals.kind import Kind, Proposal
from consistency.approvals.policy import Policy, policy_of
from consistency.base.connections import postgres

# Saving a rule waits for the transactions that hold this lock. Those only try the lock and never
# wait, since they may have locked actions that the save must update. Read the rules in a later
# statement: this statement's snapshot is from before the lock.
ARE_STEADY = "pg_try_advisory_xact_lock_shared(hashtext('consistency_rule')) AS are_rules_steady"
# `names` has the rule's action and, for a node, every name that the node was later given. With no
# rule there is still one row, which carries `renamed_groups`.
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
    """A graph's current rules. A new rule also governs actions that are already waiting."""

    rows: list[Any]
    # False while a rule is being saved. `rows` does not show that change yet.
    are_steady: bool
    # Maps a name that no group has any more to the current name of the last group that had it.
    renamed_groups: dict[str, str]

    @classmethod
    async def of(cls, graph_id: str, are_steady: bool) -> "Rules":
        """`are_steady` is what `ARE_STEADY` gave, earlier in this transaction."""
        rows = await postgres.fetch(RULES, graph_id=graph_id)
        return cls([row for row in rows if row.id], are_steady, json.loads(rows[0].renamed_groups))

    def policies(self, kind: Kind, edited: Iterable[Proposal] = ()) -> list[Policy]:
        """The policies to meet. A rule applies if it matches the original request or any edit."""
        proposals = [*kind.proposals(), *edited]
        own = [self._with_present_groups(kind.policy)] if kind.policy else []
        return own + [
            policy_of(rule)
            for rule in self.rows
            if any(_matches(rule, proposal, kind.question.nodes) for proposal in proposals)
        ]

    def concern(self, kind: Kind) -> bool:
        """Whether a rule names this action, whatever the rule's condition on the arguments."""
        nodes = kind.question.nodes
        return any(
            _names_action(rule, each, nodes) for rule in self.rows for each in kind.proposals()
        )

    def group_now(self, name: str) -> str:
        return self.renamed_groups.get(name, name)

    def _with_present_groups(self, policy: Policy) -> Policy:
        """Follow renamed groups, since a policy in a graph's code keeps the old name."""
        group = policy.group and self.group_now(policy.group)
        escalate_to = policy.escalate_to and self.group_now(policy.escalate_to)
        return replace(policy, group=group, escalate_to=escalate_to)


async def is_governed(graph_id: str) -> bool:
    """Whether the graph has a rule, or has ever asked under a policy."""
    return bool(await postgres.fetch(IS_GOVERNED, graph_id=graph_id))


def _names_action(rule: Any, proposal: Proposal, nodes: list[str]) -> bool:
    return rule.action in ("", proposal.name) or any(node in rule.names for node in nodes)


def _matches(rule: Any, proposal: Proposal, nodes: list[str]) -> bool:
    if not _names_action(rule, proposal, nodes):
        return False
    return not rule.field or conditions.holds(
        rule.field, rule.comparison, rule.value, proposal.args
    )
