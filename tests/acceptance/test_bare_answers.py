"""An answer that names no question counts only for one that its client has been sent."""

import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from langgraph_sdk.errors import ConflictError, UnprocessableEntityError

from tests.notices.receivers import receiving
from tests.resources.users import User
from tests.support.waiting import wait_for

OPEN = """
SELECT action.id, interrupt_id FROM consistency_pendingaction AS action
JOIN consistency_thread AS thread ON thread.id = action.thread_id
WHERE thread.thread_id = %s AND action.status = 'pending' ORDER BY action.id
"""
IS_BUSY = "SELECT id FROM consistency_thread WHERE thread_id = %s AND status = 'busy'"
BLOCKED = """SELECT pid FROM pg_stat_activity
WHERE datname = current_database() AND wait_event_type = 'Lock'"""
YES = {"command": {"resume": "yes"}}


class Turn:
    """A client that has been sent only the turn's first pause."""

    def __init__(self, cluster, graph="two_in_a_row", **fields):
        self.cluster, self.graph = cluster, graph
        self.sdk = User(cluster, str(uuid.uuid4()))
        self.runs, self.threads, self.id = self.sdk.runs, self.sdk.threads, self.sdk.new_thread()
        self.first = self.blindly(input={"done": [], **fields})

    def blindly(self, **body):
        """Start a run, and let it end with no reply that tells of a question."""
        self.run = self.runs.create(self.id, self.graph, **body)["run_id"]
        wait_for(lambda: not self.cluster.sql(IS_BUSY, self.id))
        return self.run

    def wait(self, **body):
        return self.runs.wait(self.id, self.graph, **body)

    def refusal(self, **body):
        with pytest.raises(ConflictError) as refused:
            self.runs.create(self.id, self.graph, **body)
        return str(refused.value)

    def stream(self, **body):
        return list(self.runs.stream(self.id, self.graph, **body))

    def open(self):
        return self.cluster.sql(OPEN, self.id)

    def follow(self, mode):
        """The thread's stream, to the end of its second run."""
        events = self.threads.join_stream(self.id, stream_mode=[mode], last_event_id="-")
        ends = (e for e in events if e.event == "state_update" or "run_done" in str(e.data))
        with contextlib.closing(events):
            next(ends), next(ends)

    def head(self):
        query = """SELECT checkpoint_id FROM consistency_checkpoint WHERE run_id = %s
            ORDER BY checkpoint_id DESC LIMIT 1"""
        return self.cluster.sql(query, self.run)[0].checkpoint_id


@contextlib.contextmanager
def on_each_note(cluster, statement):
    cluster.sql(
        f"""CREATE FUNCTION noted() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN {statement}; RETURN NULL; END $$;
        CREATE TRIGGER noted BEFORE UPDATE OF sent_at ON consistency_pendingaction
            EXECUTE FUNCTION noted()"""
    )
    try:
        yield
    finally:
        cluster.sql("DROP FUNCTION noted CASCADE")


@pytest.mark.parametrize("graph", ["two_in_a_row", "repeated", "functional"])
def test_repeated_answer_does_not_answer_the_next_question(pauses, graph):
    turn = Turn(pauses, graph)
    turn.blindly(**YES)
    (second,) = turn.open()

    for _ in range(2):
        assert second.interrupt_id in turn.refusal(**YES)

    assert turn.open() == [second]
    assert "'no'" in str(turn.wait(command={"resume": {second.interrupt_id: "no"}})["done"])


def test_late_answer_does_not_go_to_the_question_after_an_operators(pauses, operator):
    turn = Turn(pauses)
    operator.post(operator.waiting(turn.id)[0].path, verdict="approve")
    wait_for(lambda: [each.name for each in operator.waiting(turn.id)] == ["second"])

    assert "has not been sent" in turn.refusal(**YES)


def test_repeat_of_a_wait_that_was_hung_up_on_is_refused(pauses, tmp_path):
    hold = tmp_path / "hold"
    hold.touch()
    turn = Turn(pauses, "slow_asker", given=str(hold))
    body = {"assistant_id": turn.graph, **YES}

    with turn.sdk.raw.stream("POST", f"/threads/{turn.id}/runs/wait", json=body) as reply:
        assert reply.is_success
    hold.write_text("go")
    wait_for(turn.open)

    assert "has not been sent" in turn.refusal(**YES)


def test_question_counts_as_sent_to_all_of_a_clients_keys_and_by_no_other_client(pauses):
    turn, stranger = Turn(pauses), User(pauses, str(uuid.uuid4()))
    turn.blindly(**YES)
    stranger.threads.create(thread_id=turn.id)
    for body in ({"input": {"done": []}}, YES):
        stranger.runs.wait(turn.id, turn.graph, **body)
    assert stranger.threads.search()[0]["interrupts"]
    assert "has not been sent" in turn.refusal(**YES)

    turn.sdk.with_scopes("read").threads.get_state(turn.id)

    assert len(turn.wait(**YES)["done"]) == 2


def test_headers_that_tell_a_repeat_make_a_bare_answer_safe(pauses):
    turn, once = Turn(pauses), {"Idempotency-Key": "first"}
    assert turn.blindly(headers=once, **YES) == turn.blindly(headers=once, **YES)
    revision = turn.sdk.raw.get(f"/threads/{turn.id}/state?select=values").headers["etag"]

    assert len(turn.wait(headers={"If-Match": revision}, **YES)["done"]) == 2


TELLING = {
    "join": lambda t: t.runs.join(t.id, t.run),
    "cancel": lambda t: t.runs.cancel(t.id, t.run, wait=True),
    "run stream": lambda t: list(t.runs.join_stream(t.id, t.run)),
    "thread stream": lambda t: t.follow("run_modes"),
    "state stream": lambda t: t.follow("state_update"),
    "state": lambda t: t.threads.get_state(t.id),
    "checkpoint": lambda t: t.threads.get_state(t.id, checkpoint_id=t.head()),
    "history": lambda t: t.threads.get_history(t.id),
    "thread": lambda t: t.threads.get(t.id),
    "search": lambda t: t.threads.search(),
}
SILENT = {
    "earlier result": lambda t: t.runs.join(t.id, t.first),
    "earlier stream": lambda t: list(t.runs.join_stream(t.id, t.first)),
    "earlier history": lambda t: t.threads.get_history(t.id, before=t.head()),
    "run": lambda t: t.runs.get(t.id, t.run),
    "values": lambda t: t.sdk.raw.get(f"/threads/{t.id}/state?select=values").raise_for_status(),
    "search of values": lambda t: t.threads.search(select=["thread_id", "values"]),
    "without read": lambda t: t.sdk.with_scopes("run").threads.update(t.id, metadata={}),
}
PAUSES = [("two_in_a_row", YES), ("two_gates", {})]


@pytest.mark.parametrize(("graph", "answer"), PAUSES)
@pytest.mark.parametrize("way", TELLING)
def test_answer_counts_once_the_question_has_been_sent(pauses, graph, answer, way):
    turn = Turn(pauses, graph)
    turn.blindly(**answer)
    assert turn.open()[0].interrupt_id in turn.refusal(**answer)

    TELLING[way](turn)

    assert len(turn.wait(**answer)["done"]) == 2


@pytest.mark.parametrize(("graph", "answer"), PAUSES)
def test_reply_that_does_not_show_the_question_does_not_count(pauses, graph, answer):
    turn = Turn(pauses, graph)
    turn.blindly(**answer)

    for read in SILENT.values():
        read(turn)
        assert "may be a repeat" in turn.refusal(**answer)


@pytest.mark.parametrize(("graph", "answer"), PAUSES)
@pytest.mark.parametrize("mode", [None, "values", "updates", "tasks"])
def test_client_that_follows_its_runs_needs_no_id_in_any_turn(pauses, graph, answer, mode):
    turn = Turn(pauses, graph)

    for body in (answer, answer, {"input": {"done": []}}, answer, answer):
        turn.stream(stream_mode=mode, **body) if mode else turn.wait(**body)

    assert len(turn.threads.get(turn.id)["values"]["done"]) == 4


@pytest.mark.parametrize("subgraphs", [False, True])
def test_stream_sends_a_subgraphs_question(pauses, subgraphs):
    turn = Turn(pauses, "inner_two")

    turn.stream(stream_mode="updates", stream_subgraphs=subgraphs, **YES)

    assert len(turn.wait(**YES)["done"]) == 2


def test_webhook_sends_the_question(pauses):
    turn = Turn(pauses)
    with receiving() as receiver:
        with pytest.raises(UnprocessableEntityError, match="no admin has allowed it"):
            turn.blindly(webhook=receiver.url, **YES)
        allow = "UPDATE portal_destination SET allowed_networks = '{127.0.0.1}' WHERE name = %s"
        pauses.sql(allow, f"Runs of {turn.sdk.name}")
        turn.blindly(webhook=receiver.url, **YES)
        wait_for(lambda: receiver.posts)

    assert len(turn.wait(**YES)["done"]) == 2


def test_questions_that_were_sent_together_stay_sent(pauses):
    turn = Turn(pauses, "parallel")
    left, _ = turn.runs.join(turn.id, turn.first)["__interrupt__"]
    turn.blindly(command={"resume": {left["id"]: "no"}})

    assert len(turn.wait(**YES)["done"]) == 2


def test_answer_that_the_node_refused_can_be_corrected(pauses):
    turn = Turn(pauses, "typed")
    turn.blindly(command={"resume": {"seats": 3}})

    assert turn.wait(command={"resume": {"seats": 4}})["done"] == ["Seats(seats=4)"]


@pytest.mark.parametrize("is_sent", [True, False])
def test_edit_leaves_a_second_question_as_sent_or_unsent_as_it_was(pauses, is_sent):
    turn = Turn(pauses)
    (turn.wait if is_sent else turn.blindly)(**YES)

    turn.threads.update_state(turn.id, {"given": 1})

    assert "__interrupt__" not in turn.wait(**YES) if is_sent else turn.refusal(**YES)


def test_edit_at_a_second_gate_leaves_it_passable(pauses):
    turn = Turn(pauses, "two_gates")
    turn.wait()

    turn.threads.update_state(turn.id, {"given": 1})

    assert turn.wait()["done"] == ["draft", "send"]


def test_first_question_of_a_turn_from_before_turns_were_recorded(pauses):
    turn = Turn(pauses)
    for body in (YES, YES):
        turn.wait(**body)
    turn.blindly(input={"done": []})
    pauses.sql(
        """WITH thread AS (
            UPDATE consistency_thread SET turn_fence = 0 WHERE thread_id = %s RETURNING id
        ) UPDATE consistency_run SET begins_turn = false WHERE thread_id IN (TABLE thread)""",
        turn.id,
    )

    turn.blindly(**YES)

    assert "has not been sent" in turn.refusal(**YES)


@pytest.mark.parametrize("way", ["join", "run stream", "state"])
def test_question_is_noted_before_it_goes_out(pauses, way):
    turn = Turn(pauses)
    turn.blindly(**YES)

    with ThreadPoolExecutor() as pool, psycopg.connect(pauses.database_url) as holder:
        lock = "SELECT FROM consistency_pendingaction WHERE id = %s FOR UPDATE"
        holder.execute(lock, [turn.open()[0].id])
        path = {"state": "state", "join": f"runs/{turn.run}/join"}.get(way)
        path, heard = f"/threads/{turn.id}/{path or f'runs/{turn.run}/stream'}", []

        def listen():
            with turn.sdk.raw.stream("GET", path) as reply:
                heard.extend(reply.iter_text())

        listening = pool.submit(listen)
        wait_for(lambda: pauses.sql(BLOCKED))
        early = "".join(heard)
        holder.rollback()
        listening.result()

    asked = turn.open()[0].interrupt_id
    assert (asked in early, asked in "".join(heard)) == (False, True)


def test_standby_serves_the_question_without_a_note(pauses):
    turn = Turn(pauses)
    turn.blindly(**YES)

    with on_each_note(pauses, "RAISE read_only_sql_transaction"):
        assert turn.threads.get_state(turn.id)["interrupts"]
        assert turn.runs.join(turn.id, turn.run)["__interrupt__"]

    assert "has not been sent" in turn.refusal(**YES)


def test_question_does_not_go_out_unnoted_in_an_outage(pauses):
    turn = Turn(pauses)
    turn.blindly(**YES)
    pauses.sql("CREATE SEQUENCE tries")

    with on_each_note(pauses, "IF nextval('tries') < 3 THEN RAISE admin_shutdown; END IF"):
        assert turn.sdk.raw.get(f"/threads/{turn.id}/state").status_code == 503
        assert turn.runs.join(turn.id, turn.run)["__interrupt__"]

    assert len(turn.wait(**YES)["done"]) == 2


def test_first_question_and_no_question_need_no_note(pauses):
    pauses.sql("CREATE SEQUENCE notes")
    with on_each_note(pauses, "PERFORM nextval('notes')"):
        turn = Turn(pauses, "plain")
        for way in TELLING.keys() - {"thread stream", "state stream"}:
            TELLING[way](turn)
        turn.stream(**YES)
        turn.stream(input={"done": []})
        turn.wait(**YES)
        turn.follow("run_modes")

    assert pauses.sql("SELECT nextval('notes')")[0].nextval == 1
