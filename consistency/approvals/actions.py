"""Opens and closes pending actions. The caller must hold the row lock of their thread."""

import contextlib
import functools
import json
from dataclasses import dataclass, field
from typing import Any

from consistency.approvals.governance import ARE_STEADY, Rules
from consistency.approvals.kind import Kind, Proposal
from consistency.approvals.kinds import kind_of
from consistency.approvals.models import Cause
from consistency.approvals.needs import Given, Needs, Operator
from consistency.approvals.policy import Policy
from consistency.approvals.replacing import (
    Earlier,
    EarlierRow,
    Replaced,
    has_unused_answers,
    replaced_by,
)
from consistency.approvals.signals import ActionEvent, announce
from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.encryption_keys import keyring
from consistency.base.values.errors import UnreadableValue
from consistency.base.values.jsonform import to_json
from consistency.records.audit import log
from consistency.records.question import Question
from consistency.records.runs.graphs import note_policy

LONGEST_SEARCH_TEXT = 500
# Seconds until a worker reviews an action again: while a rule is being saved, and while the action
# is fully approved but its thread is quarantined.
UNSTEADY_RECHECK, QUARANTINE_RECHECK = 1.0, 30.0

# An approval stores its operator's group names. This follows any later renames of those groups.
GROUPS_NOW = """ARRAY(
    SELECT coalesce((
        SELECT present.name FROM consistency_formergroupname AS former
        JOIN auth_group AS present ON present.id = former.group_id
        WHERE former.name = held AND former.until > approval.at ORDER BY until LIMIT 1
    ), held) FROM unnest(approval.groups) AS held
)"""
OPEN = f"""
SELECT action.id, action.thread_id, client.name AS client, thread.thread_id AS thread_name,
    asked_by_id, action.graph_id, question, revision, edited_answer, is_escalated, approvals_needed,
    extract(epoch FROM clock_timestamp() - action.created_at)::float AS age,
    named_groups, edited_proposals, (
        SELECT json_agg(json_build_array(operator_id, operator, {GROUPS_NOW}, age) ORDER BY id)
        FROM consistency_approval AS approval
        WHERE action_id = action.id AND revision = action.revision
    )::text AS approvals,
    EXISTS (SELECT FROM consistency_quarantine WHERE thread_id = thread.id) AS is_quarantined,
    {ARE_STEADY}
FROM consistency_pendingaction AS action
JOIN consistency_thread AS thread ON thread.id = action.thread_id
JOIN consistency_client AS client ON client.id = thread.client_id
WHERE action.status = 'pending'
"""
# Selects open actions, actions whose answer a run has yet to deliver, and decided actions that a
# new question may replace. A run with an answer has a priority, so the rest of the thread's queue,
# which may be long, is not read. The inner ORDER BY makes Postgres pick the right index.
EARLIER = """
WITH on_its_way AS (
    SELECT action_id AS id FROM (
        SELECT id FROM consistency_run
        WHERE thread_id = %(thread)s AND finished_at IS NULL AND priority > 0
        ORDER BY priority DESC, due_at, id OFFSET 0
    ) AS run
    JOIN consistency_decision AS decision ON decision.run_id = run.id
)
SELECT id, interrupt_id, question, replaces_id, status = 'pending' AS is_open,
    id IN (SELECT id FROM on_its_way) AS is_on_its_way,
    EXISTS (
        SELECT FROM consistency_statemigration
        WHERE thread_id = %(thread)s AND created_at > action.created_at AND undone_at IS NULL
    ) AS is_migrated
FROM consistency_pendingaction AS action
WHERE thread_id = %(thread)s AND (
    status = 'pending' OR id IN (SELECT id FROM on_its_way)
    OR status = 'decided' AND (
        %(has_unused_answers)s OR interrupt_id = ANY(%(interrupt_ids)s::text[])
        OR id IN (SELECT action_id FROM consistency_decision WHERE run_id = %(run)s)
    ) AND id NOT IN (
        SELECT replaces_id FROM consistency_pendingaction
        WHERE thread_id = %(thread)s AND replaces_id IS NOT NULL
    )
)
ORDER BY id DESC
"""
ASK = """
INSERT INTO consistency_pendingaction (thread_id, asked_by_id, graph_id, interrupt_id, kind, name,
    question, search_text, replaces_id, asked_again_because, approvals_needed, groups, named_groups,
    expires_at, review_at)
VALUES (%(thread)s, %(run)s, %(graph_id)s, %(interrupt_id)s, %(kind)s, %(name)s, %(question)s,
    %(search_text)s, %(replaces)s, %(cause)s, %(approvals_needed)s, %(groups)s::text[],
    %(named_groups)s::text[], statement_timestamp() + make_interval(secs => %(expires_in)s),
    statement_timestamp() + make_interval(secs => %(review_in)s))
ON CONFLICT DO NOTHING RETURNING id
"""
STORE_NEEDS = """
UPDATE consistency_pendingaction
SET approvals_needed = %(approvals_needed)s, groups = %(groups)s::text[],
    named_groups = %(named_groups)s::text[], is_escalated = %(is_escalated)s,
    expires_at = created_at + make_interval(secs => %(expires_in)s),
    review_at = created_at + make_interval(secs => %(review_in)s)
WHERE id = %(action)s
"""
SUPERSEDE = """
UPDATE consistency_pendingaction
SET status = 'superseded', closed_at = now(), superseded_by = %(run)s::bigint
WHERE thread_id = %(thread)s AND status = 'pending' AND id <> ALL(%(kept)s::bigint[]) RETURNING id
"""
# The questions that a run was to answer. Empty if a later run interrupted or rolled back that run,
# since reopening them would make the later run wait for an answer.
UNUSED = """
SELECT action.id, thread_id, asked_by_id, graph_id, question FROM consistency_decision AS decision
JOIN consistency_pendingaction AS action ON action.id = decision.action_id
WHERE decision.run_id = %(run)s AND NOT EXISTS (
    SELECT FROM consistency_run WHERE thread_id = action.thread_id AND finished_at IS NULL
        AND id > %(run)s AND multitask_strategy IN ('interrupt', 'rollback')
)
"""
# Release 0.1.0 sets no `superseded_by`. It closed an action in the transaction that accepted the
# run, so the two have the same time. Its web processes go on doing so during an upgrade.
SUPERSEDED_BY = """
SELECT action.id, action.thread_id, asked_by_id, action.graph_id, question
FROM consistency_run AS run JOIN consistency_pendingaction AS action USING (thread_id)
WHERE run.id = %(run)s AND action.status = 'superseded'
    AND coalesce(superseded_by = run.id, closed_at = run.created_at)
"""


@dataclass(frozen=True)
class OpenAction:
    id: int
    thread_id: int
    client: str
    thread_name: str
    asked_by_id: int
    graph_id: str
    payload: bytes
    # Counts the edits that await further approvals. A decision names the revision that it is for.
    revision: int
    edited_answer: bytes | None
    is_escalated: bool
    approvals_needed: int
    age: float
    named_groups: list[str]
    edited_proposals: bytes | None
    # The approvals of this revision, as JSON.
    approvals: str | None
    is_quarantined: bool
    rules: Rules = field(kw_only=True)

    @functools.cached_property
    def question(self) -> Question:
        return Question.load(self.payload)

    @functools.cached_property
    def kind(self) -> Kind:
        return kind_of(self.question)

    @property
    def current_answer(self) -> Any:
        """The answer that an approval would send now, including operators' edits."""
        return payloads.load(self.edited_answer) if self.edited_answer else self.kind.approval()

    @property
    def proposals(self) -> list[Proposal]:
        """What operators are shown."""
        return self.kind.proposals_in(self.current_answer)

    @property
    def edits(self) -> list[Proposal]:
        """The proposals from all edits so far, oldest first, as JSON values."""
        stored = payloads.load(self.edited_proposals) if self.edited_proposals else []
        return [Proposal(name, args) for name, args in stored]

    @functools.cached_property
    def needs(self) -> Needs:
        rows = json.loads(self.approvals or "[]")
        given = [
            # The approval may have been stored while its group was being renamed.
            Given(Operator(key, name, [self.rules.group_now(each) for each in groups]), age)
            for key, name, groups, age in rows
        ]
        return Needs(self.policies(), given, self.age)

    def needs_if_edited(self, answer: Any) -> Needs:
        """An edit discards the approvals so far, which were for other arguments."""
        return Needs(self.policies(answer), age=self.age)

    def policies(self, *answers: Any) -> list[Policy]:
        answers = (self.current_answer, *answers)
        proposals = [each for answer in answers for each in self.kind.proposals_in(answer)]
        return self.rules.policies(self.kind, [*self.edits, *proposals])

    async def store(self, needs: Needs) -> None:
        """Update the columns by which the action is listed, announced and reviewed."""
        await postgres.fetch(STORE_NEEDS, action=self.id, **_columns(needs, self.rules))

    async def announce_update(self, needs: Needs) -> None:
        has_new_group = not {*needs.named_groups} <= {*self.named_groups}
        await announce(ActionEvent.ASSIGNED if has_new_group else ActionEvent.UPDATED, [self.id])

    async def audit(self, actor: str, event: str, **detail: Any) -> None:
        names = self.client, self.thread_name
        await log.record_named(actor, event, f"action {self.id}", names, detail)


async def open_actions(thread: int, only: int | None = None) -> list[OpenAction]:
    rest = "AND action.id = %(only)s" if only else "ORDER BY action.id"
    return await _open(f"{OPEN} AND action.thread_id = %(thread)s {rest}", thread=thread, only=only)


async def open_actions_among(actions: list[int]) -> list[OpenAction]:
    return await _open(f"{OPEN} AND action.id = ANY(%(actions)s::bigint[])", actions=actions)


async def _open(statement: str, **params: Any) -> list[OpenAction]:
    rows = await postgres.fetch(statement, **params)
    graphs = {row.graph_id: row.are_rules_steady for row in rows}
    rules = {graph: await Rules.of(graph, are_steady) for graph, are_steady in graphs.items()}
    return [OpenAction(*row[:-1], rules=rules[row.graph_id]) for row in rows]


async def record_questions(thread: int, run: int, graph_id: str, questions: list[Question]) -> None:
    """Make the open actions match what the graph waits for, now that `run` has finished."""
    rows = await postgres.fetch_as(
        EarlierRow,
        EARLIER,
        thread=thread,
        run=run,
        interrupt_ids=[question.interrupt_id for question in questions],
        has_unused_answers=any(map(has_unused_answers, questions)),
    )
    undelivered = {row.interrupt_id: row for row in rows if row.is_open or row.is_on_its_way}
    kept, new = [], []
    for question in questions:
        row = undelivered.get(question.interrupt_id)
        # A node runs again when its sibling is answered, and may then ask something different.
        if row and (row.is_on_its_way or _is_still_asked(row.question, question)):
            kept.append(row.id)
        else:
            new.append(question)
    if any(row.is_open and row.id not in kept for row in rows):
        await supersede(thread, "the graph", kept)
    left = [Earlier(row) for row in rows if row.id not in kept and not row.is_on_its_way]
    await _ask(thread, run, graph_id, [(each, replaced_by(each, left)) for each in new])


def _is_still_asked(stored: bytes, question: Question) -> bool:
    with contextlib.suppress(UnreadableValue):
        is_same = payloads.are_same(stored, question.dump())
        return is_same or Question.load(stored).asks_the_same(question)
    return False


async def supersede(
    thread: int, by: str, kept: list[int] | None = None, *, run: int | None = None
) -> None:
    """Close open actions undecided. If `run` is later refused, `ask_again` reopens them."""
    rows = await postgres.fetch(SUPERSEDE, thread=thread, kept=kept or [], run=run)
    closed = [row.id for row in rows]
    for action in closed:
        await log.record(by, "action.superseded", f"action {action}", thread=thread)
    await announce(ActionEvent.SUPERSEDED, closed)


async def ask_again(run: int, *, also_superseded: bool = False) -> None:
    """Reopen the questions of a run that ended before it used its answers."""
    statement = f"{UNUSED} UNION ALL {SUPERSEDED_BY}" if also_superseded else UNUSED
    cause = Cause.REFUSED if also_superseded else Cause.UNDELIVERED
    for row in await postgres.fetch(statement, run=run):
        asked = Question.load(row.question), Replaced(row.id, cause)
        await _ask(row.thread_id, row.asked_by_id, row.graph_id, [asked])


async def replace_actions(waiting: list[OpenAction], questions: list[Question], by: str) -> None:
    """Replace each open action with a new one, after the thread's state was corrected."""
    await supersede(waiting[0].thread_id, by)
    for action, question in zip(waiting, questions, strict=True):
        asked = question, Replaced(action.id, Cause.CORRECTED)
        await _ask(action.thread_id, action.asked_by_id, action.graph_id, [asked])


async def _ask(
    thread: int, run: int, graph_id: str, questions: list[tuple[Question, Replaced | None]]
) -> None:
    if not questions:
        return
    lock = await postgres.fetch_one(f"SELECT {ARE_STEADY}")
    rules = await Rules.of(graph_id, lock.are_rules_steady)
    kinds, opened = [kind_of(question) for question, _ in questions], []
    for kind, (_, replaced) in zip(kinds, questions, strict=True):
        words = [[each.name, each.description, each.args] for each in kind.proposals()]
        opened += await postgres.fetch(
            ASK,
            thread=thread,
            run=run,
            graph_id=graph_id,
            interrupt_id=kind.question.interrupt_id,
            kind=kind.key,
            name=kind.name,
            question=kind.question.dump(),
            search_text=to_json([kind.name] if keyring().writing else words)
            .decode()
            .casefold()[:LONGEST_SEARCH_TEXT],
            replaces=replaced.action if replaced else None,
            cause=replaced.cause.value if replaced else "",
            **_columns(Needs(rules.policies(kind)), rules),
        )
    if any(kind.policy for kind in kinds):
        await note_policy(graph_id)
    await announce(ActionEvent.OPENED, [row.id for row in opened])


def _columns(needs: Needs, rules: Rules) -> dict[str, Any]:
    reviews = [needs.expires_in, needs.escalates_in]
    if not rules.are_steady:
        reviews.append(needs.age + UNSTEADY_RECHECK)
    if needs.is_met:
        reviews.append(needs.age + QUARANTINE_RECHECK)
    return {
        "approvals_needed": needs.approvals_needed,
        "groups": needs.awaited_groups,
        "named_groups": needs.named_groups,
        "is_escalated": needs.is_escalated,
        "expires_in": needs.expires_in,
        "review_in": min(filter(None, reviews), default=None),
    }
