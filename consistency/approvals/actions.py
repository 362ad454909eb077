"""Opening and closing pending actions. Whoever changes them holds their thread's row lock."""

import functools
from dataclasses import dataclass, field
from typing import Any

from consistency import payloads
from consistency.approvals.governance import ARE_STEADY, Rules, note_policy, summary_of
from consistency.approvals.kind import Kind, Proposal
from consistency.approvals.kinds import kind_of
from consistency.approvals.listeners import Change, announce
from consistency.approvals.policy import Policy
from consistency.approvals.question import Question
from consistency.audit import log
from consistency.connections import postgres
from consistency.encryption.keys import keyring
from consistency.values.jsonform import to_json

LONGEST_SEARCH_TEXT = 500

OPEN = f"""
SELECT action.id, action.thread_id, client.name AS client, thread.thread_id AS thread_name,
    asked_by_id, action.graph_id, question, revision, edited_answer, is_escalated, approvals_needed,
    extract(epoch FROM clock_timestamp() - action.created_at)::float AS age, {ARE_STEADY}
FROM consistency_pendingaction AS action
JOIN consistency_thread AS thread ON thread.id = action.thread_id
JOIN consistency_client AS client ON client.id = thread.client_id
WHERE action.thread_id = %(thread)s AND action.status = 'pending'
"""
# Open, or decided with the answer still on its way to the graph. A run with an answer always goes
# ahead, so the thread's queue, which may be long, need not be read. The order picks the index.
UNDELIVERED = """
SELECT id, interrupt_id, question, true AS is_open FROM consistency_pendingaction
WHERE thread_id = %(thread)s AND status = 'pending'
UNION ALL
SELECT action.id, action.interrupt_id, action.question, false
FROM (
    SELECT id FROM consistency_run
    WHERE thread_id = %(thread)s AND finished_at IS NULL AND priority > 0
    ORDER BY priority DESC, due_at, id OFFSET 0
) AS run
JOIN consistency_decision AS decision ON decision.run_id = run.id
JOIN consistency_pendingaction AS action ON action.id = decision.action_id
"""
ASK = """
INSERT INTO consistency_pendingaction (thread_id, asked_by_id, graph_id, interrupt_id, kind, name,
    question, search_text, approvals_needed, groups, expires_at, review_at)
VALUES (%(thread)s, %(run)s, %(graph_id)s, %(interrupt_id)s, %(kind)s, %(name)s, %(question)s,
    %(search_text)s, %(approvals_needed)s, %(groups)s::text[],
    statement_timestamp() + make_interval(secs => %(expires_in)s),
    statement_timestamp()
        + make_interval(secs => least(%(expires_in)s, %(escalates_in)s, %(recheck_in)s)))
ON CONFLICT DO NOTHING RETURNING id
"""
SUMMARISE = """
UPDATE consistency_pendingaction
SET approvals_needed = %(approvals_needed)s, groups = %(groups)s::text[],
    is_escalated = %(is_escalated)s,
    expires_at = created_at + make_interval(secs => %(expires_in)s),
    review_at = created_at
        + make_interval(secs => least(%(expires_in)s, %(escalates_in)s, %(recheck_in)s))
WHERE id = %(action)s
"""
SUPERSEDE = """
UPDATE consistency_pendingaction SET status = 'superseded', closed_at = now()
WHERE thread_id = %(thread)s AND status = 'pending' AND id <> ALL(%(kept)s::bigint[]) RETURNING id
"""
# Not if the run made way for another, which would then have to wait for the answer.
UNUSED = """
SELECT thread_id, asked_by_id, graph_id, question FROM consistency_decision AS decision
JOIN consistency_pendingaction AS action ON action.id = decision.action_id
WHERE decision.run_id = %(run)s AND NOT EXISTS (
    SELECT FROM consistency_run WHERE thread_id = action.thread_id AND finished_at IS NULL
        AND id > %(run)s AND multitask_strategy IN ('interrupt', 'rollback')
)
"""
# Closed in the transaction that accepted the run.
SUPERSEDED_BY = """
SELECT action.thread_id, asked_by_id, action.graph_id, question FROM consistency_run AS run
JOIN consistency_pendingaction AS action USING (thread_id)
WHERE run.id = %(run)s AND action.status = 'superseded' AND closed_at = run.created_at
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
    # Counts the edits that wait for further approvals. A decision names the one that it saw.
    revision: int
    edited_answer: bytes | None
    is_escalated: bool
    approvals_needed: int
    age: float
    rules: Rules = field(kw_only=True)

    @functools.cached_property
    def question(self) -> Question:
        return Question.load(self.payload)

    @functools.cached_property
    def kind(self) -> Kind:
        return kind_of(self.question)

    @property
    def standing_answer(self) -> Any:
        """What approving it, as it now stands, would answer."""
        return payloads.load(self.edited_answer) if self.edited_answer else self.kind.approval()

    @property
    def proposals(self) -> list[Proposal]:
        """What operators are shown."""
        return self.kind.proposals_in(self.standing_answer)

    def policies(self, *answers: Any) -> list[Policy]:
        answers = (self.standing_answer, *answers)
        proposals = [each for answer in answers for each in self.kind.proposals_in(answer)]
        return self.rules.policies(self.kind, proposals)

    async def summarise(self, *answers: Any) -> dict[str, Any]:
        summary = summary_of(self.policies(*answers), self.rules, self.age)
        await postgres.fetch(SUMMARISE, action=self.id, **summary)
        return summary

    async def audit(self, actor: str, event: str, **detail: Any) -> None:
        names = self.client, self.thread_name
        await log.record_named(actor, event, f"action {self.id}", names, detail)


async def open_actions(thread: int, only: int | None = None) -> list[OpenAction]:
    statement = f"{OPEN} AND action.id = %(only)s" if only else f"{OPEN} ORDER BY action.id"
    rows = await postgres.fetch(statement, thread=thread, only=only)
    graphs = {row.graph_id: row.are_rules_steady for row in rows}
    rules = {graph: await Rules.of(graph, are_steady) for graph, are_steady in graphs.items()}
    return [OpenAction(*row[:-1], rules=rules[row.graph_id]) for row in rows]


async def record_questions(thread: int, run: int, graph_id: str, questions: list[Question]) -> None:
    """Make the open actions match what the graph waits for, now that `run` has finished."""
    undelivered = await postgres.fetch(UNDELIVERED, thread=thread)
    earlier = {row.interrupt_id: row for row in undelivered}
    kept, new = [], []
    for question in questions:
        row = earlier.get(question.interrupt_id)
        # A node runs again when its sibling is answered, and may then ask something different.
        if row and (not row.is_open or payloads.are_same(row.question, question.dump())):
            kept.append(row.id)
        else:
            new.append(question)
    if len(kept) < len(undelivered):
        await supersede(thread, "the graph", kept)
    await _ask(thread, run, graph_id, new)


async def supersede(thread: int, by: str, kept: list[int] | None = None) -> None:
    closed = [row.id for row in await postgres.fetch(SUPERSEDE, thread=thread, kept=kept or [])]
    for action in closed:
        await log.record(by, "action.superseded", f"action {action}", thread=thread)
    await announce(Change.SUPERSEDED, closed)


async def ask_again(run: int, *, also_superseded: bool = False) -> None:
    """The run ended before it used its answers, so their questions are open anew."""
    statement = f"{UNUSED} UNION ALL {SUPERSEDED_BY}" if also_superseded else UNUSED
    for row in await postgres.fetch(statement, run=run):
        await _ask(row.thread_id, row.asked_by_id, row.graph_id, [Question.load(row.question)])


async def _ask(thread: int, run: int, graph_id: str, questions: list[Question]) -> None:
    if not questions:
        return
    lock = await postgres.fetch_one(f"SELECT {ARE_STEADY}")
    rules = await Rules.of(graph_id, lock.are_rules_steady)
    kinds, opened = list(map(kind_of, questions)), []
    for kind in kinds:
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
            **summary_of(rules.policies(kind), rules, age=0),
        )
    if any(kind.policy for kind in kinds):
        await note_policy(graph_id)
    await announce(Change.OPENED, [row.id for row in opened])
