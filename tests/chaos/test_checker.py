"""The checker passes a sound history, and names what is wrong with a doctored one."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos import evidence as kinds
from tests.chaos.checker import WORKLOADS, check_coverage, check_thread, report
from tests.chaos.evidence import Evidence, Request, Thread
from tests.chaos.nodes import PROVIDERS
from tests.chaos.workloads.cancels import CANCEL_IGNORED
from tests.chaos.workloads.governed import GOT_ROUND, UNAPPROVED
from tests.chaos.workloads.unfinished import FALSE_ALARM, VANISHED

TURN = {"input": {}}


def thread_of(workload, *runs, **values):
    """Each run is `(body, what it adds to the log, notes)`. They are named a, b, c and so on."""
    thread = Thread("t", workload, is_played_out=True, status="idle", values={"log": [], **values})
    for op, (body, entries, notes) in zip("abcd", runs, strict=False):
        thread.log.extend(entries.split())
        thread.requests.append(Request(op, body, notes, op, result={"log": [*thread.log]}))
        thread.runs.append({"run_id": op, "op": op, "status": "success"})
    thread.checkpoints = [checkpoint("1", None), checkpoint("2", "1"), checkpoint("3", None, "in")]
    return thread


def checkpoint(id, parent, ns=""):
    return {"ns": ns, "id": id, "parent": parent}


def counter():
    return thread_of("counter", (TURN, "a:add a:append", {}), (TURN, "b:add b:append", {}), count=2)


def if_match():
    thread = thread_of("if_match", (TURN, "a:save", {}), (TURN, "b:save", {}), count=2)
    thread.requests.append(Request("c", TURN, refusal=412))
    return thread


def branches():
    return thread_of(
        "branches", (TURN, "a:split a:awaiting a:blocking a:inner1 a:inner2 a:join", {})
    )


def questions():
    answers = "", "a:first=first a:second=second", "a:third=third"
    thread = thread_of("questions", (TURN, "", {}), *(({}, each, {}) for each in answers))
    for request, question in zip(thread.requests, ["first", "second", "third"], strict=False):
        request.result["__interrupt__"] = [{"value": question}]
    return thread


def gates():
    passing = {}, "a:send a:file", {"passes": "a"}
    return thread_of("gates", (TURN, "a:draft", {}), passing, (TURN, "c:draft", {}))


def cancels():
    thread = thread_of(
        "cancels",
        (TURN, "a:one", {"cancel": "interrupt", "cancel_reply": 202}),
        (TURN, "", {"cancel": "rollback", "cancel_reply": 202}),
        (TURN, "c:one c:two c:three", {}),
    )
    thread.runs[0]["status"] = "interrupted"
    del thread.runs[1]
    return thread


def payments():
    """Its run met an unknown outcome, and was carried on once that was settled."""
    receipts = [f"{provider}:1" for provider in PROVIDERS]
    thread = thread_of("payments", (TURN, "a:confirm", {}), receipts=receipts)
    thread.charges = [charge(provider, "1") for provider in PROVIDERS]
    thread.requests[0].result = failure("OutcomeUnknown")
    thread.runs[0]["status"] = "error"
    thread.runs.append(run_of("a"))
    return thread


def governed():
    thread = thread_of(
        "governed",
        (TURN, "a:draft a:approved", {"votes": ["ann approve", "bob approve"]}),
        (TURN, "b:draft b:rejected", {"votes": ["ann approve", "bob reject"]}),
    )
    thread.requests.append(Request("c", {}, {"is_way_round": True}, refusal=403))
    thread.charges = [charge("deduplicating", "1")]
    thread.runs += [run_of("a"), run_of("b")]
    return thread


def going_back():
    turn = TURN, "", {"repeats": False, "paid": "forgetful:1"}
    thread = thread_of("going_back", turn, ({"checkpoint_id": "1"}, "", {}))
    thread.checkpoints.append(checkpoint("4", "1"))
    thread.charges = [charge("forgetful", "1")]
    return thread


def unfinished():
    thread = thread_of("unfinished", *((TURN, "", {"is_listed": each}) for each in (False, True)))
    thread.charges = [charge("forgetful", "1")]
    return thread


def set_back():
    """A turn whose client was told of it is gone, and the provider without keys acted twice."""
    thread = governed()
    thread.is_set_back, thread.runs = True, []
    thread.charges += [charge("forgetful", "1"), charge("forgetful", "2")]
    return thread


def charge(provider, id):
    return {"provider": provider, "booking_id": "a", "id": id}


def failure(error):
    return {"__error__": {"error": error}}


def run_of(op):
    return {"run_id": "another", "op": op, "status": "success"}


def swap_answers(thread):
    thread.log[:2] = "a:first=second", "a:second=first"


def interleave(thread):
    thread.log[1:3] = thread.log[2], thread.log[1]


DOCTORED = [
    (counter, kinds.LOST_RUN, lambda t: t.runs.pop()),
    (counter, kinds.STUCK_RUN, lambda t: t.runs[1].update(status="running")),
    (counter, kinds.STUCK_RUN, lambda t: setattr(t, "status", "busy")),
    (counter, kinds.STUCK_RUN, lambda t: setattr(t, "is_played_out", False)),
    (counter, kinds.EXTRA_RUN, lambda t: t.runs.append(run_of("a"))),
    (counter, kinds.FAILED_RUN, lambda t: t.requests[0].result.update(failure("KeyError"))),
    (counter, kinds.FALSE_SUCCESS, lambda t: t.runs[0].update(status="error")),
    (counter, kinds.FALSE_SUCCESS, lambda t: t.runs[0].update(status="interrupted")),
    (counter, kinds.FALSE_SUCCESS, lambda t: t.requests[0].told_log.pop()),
    (counter, kinds.FALSE_SUCCESS, lambda t: t.requests[0].told_log.append("z:add")),
    (counter, kinds.LOST_UPDATE, lambda t: t.values.update(count=1)),
    (counter, kinds.LOST_UPDATE, interleave),
    (counter, kinds.DOUBLED_UPDATE, lambda t: t.values.update(count=3)),
    (counter, kinds.FORK, lambda t: t.checkpoints.append(checkpoint("4", "1"))),
    (counter, kinds.FORK, lambda t: t.checkpoints.append(checkpoint("4", None, "in"))),
    (counter, kinds.FORK, lambda t: t.checkpoints.pop(0)),
    (counter, kinds.FORK, lambda t: t.checkpoints.clear()),
    (counter, kinds.SURPRISE, lambda t: t.surprises.append("a 500")),
    (if_match, kinds.LOST_UPDATE, lambda t: t.values.update(count=1)),
    (if_match, kinds.EXTRA_RUN, lambda t: t.runs.append(run_of("c"))),
    (branches, kinds.LOST_UPDATE, lambda t: t.log.remove("a:inner2")),
    (branches, kinds.DOUBLED_UPDATE, lambda t: t.log.append("a:blocking")),
    (questions, kinds.WRONG_ANSWER, swap_answers),
    (questions, kinds.WRONG_ANSWER, lambda t: t.requests[1].result.pop("__interrupt__")),
    (gates, kinds.GATE_PASSED, lambda t: t.log.append("c:send")),
    (gates, kinds.GATE_PASSED, lambda t: t.requests[0].told_log.append("a:send")),
    (gates, kinds.LOST_UPDATE, lambda t: t.log.remove("a:send")),
    (cancels, CANCEL_IGNORED, lambda t: t.log.append("a:two")),
    (cancels, CANCEL_IGNORED, lambda t: t.log.append("b:one")),
    (cancels, kinds.LOST_UPDATE, lambda t: t.runs[0].update(status="success")),
    (payments, kinds.EXTRA_RUN, lambda t: t.runs.append(run_of("a"))),
    (payments, kinds.FALSE_SUCCESS, lambda t: t.values["receipts"].append("forgetful:9")),
    (payments, kinds.LOST_UPDATE, lambda t: t.values["receipts"].pop()),
    (governed, UNAPPROVED, lambda t: t.charges[0].update(booking_id="b")),
    (governed, UNAPPROVED, lambda t: t.requests[0].notes.update(votes=["ann approve"] * 2)),
    (governed, UNAPPROVED, lambda t: t.requests[0].notes.update(was_paid_early=True)),
    (governed, GOT_ROUND, lambda t: setattr(t.requests[2], "run_id", "c")),
    (governed, kinds.MISSING_EFFECT["deduplicating"], lambda t: t.charges.clear()),
    (governed, kinds.WRONG_ANSWER, lambda t: t.log.append("b:approved")),
    (governed, kinds.EXTRA_RUN, lambda t: t.runs.append(run_of("a"))),
    (going_back, kinds.DUPLICATE_EFFECT["forgetful"], lambda t: t.charges.extend(t.charges)),
    (going_back, kinds.MISSING_EFFECT["forgetful"], lambda t: t.turns[0].notes.update(repeats=1)),
    (going_back, kinds.FALSE_SUCCESS, lambda t: t.turns[0].notes.update(paid="")),
    (going_back, kinds.FORK, lambda t: t.checkpoints.append(checkpoint("5", "1"))),
    (set_back, kinds.UNREADABLE, lambda t: setattr(t, "fault", "GET /state got 409")),
    (set_back, kinds.FORK, lambda t: t.checkpoints.pop(0)),
    (set_back, kinds.STUCK_RUN, lambda t: setattr(t, "status", "busy")),
    (set_back, kinds.DOUBLED_UPDATE, lambda t: t.log.append("a:draft")),
    (set_back, kinds.DUPLICATE_EFFECT["deduplicating"], lambda t: t.charges.extend(t.charges)),
    (set_back, UNAPPROVED, lambda t: t.charges[0].update(booking_id="b")),
    (unfinished, VANISHED, lambda t: t.turns[1].notes.update(is_listed=False)),
    (unfinished, FALSE_ALARM, lambda t: t.turns[0].notes.update(is_listed=True)),
]


def found_in(thread):
    return {kind for kind, _ in check_thread(thread)}


@pytest.mark.parametrize(("sound", "kind", "doctor"), DOCTORED)
def test_a_history_passes_until_it_is_doctored(sound, kind, doctor):
    thread = sound()
    assert found_in(thread) == set()
    doctor(thread)
    assert kind in found_in(thread)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_duplicate_and_missing_effects_are_laid_at_their_provider(provider):
    thread = payments()
    thread.charges.append(charge(provider, "2"))
    assert found_in(thread) == {kinds.DUPLICATE_EFFECT[provider]}
    thread.charges = [each for each in thread.charges if each["provider"] != provider]
    assert found_in(thread) == {kinds.MISSING_EFFECT[provider], kinds.FALSE_SUCCESS}


def test_a_run_proves_nothing_without_enough_work_and_faults():
    threads = [thread_of(name, (TURN, "", {})) for name in WORKLOADS]
    fault = {"kind": "kill", "in_flight": 3}
    evidence = Evidence(1, len(threads), {"kill": 1}, threads=threads, faults=[fault])
    assert list(check_coverage(evidence)) == []

    fault["in_flight"] = 0
    threads[0].runs[0]["status"] = "error"
    assert [detail for _, detail in check_coverage(evidence)] == [
        f"{len(threads) - 1} runs completed, of {len(threads)}",
        f"no run of {threads[0].workload} completed",
        "kill struck 1 times too few",
    ]


def test_saved_evidence_with_a_violation_fails_and_names_its_thread(tmp_path, capsys):
    thread = counter()
    thread.values["count"] = 1
    Evidence(1, 1, {}, threads=[thread]).save(tmp_path / "evidence.json")

    assert report(Evidence.load(tmp_path / "evidence.json")) == 1
    assert "1  updates lost\n          t: 2 turns counted 1\n" in capsys.readouterr().out


def test_the_checker_imports_nothing_from_the_product():
    program = "import sys, tests.chaos.checker; print(*sys.modules)"
    root = Path(__file__).parents[2]
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True).split()
    assert "tests.chaos.workloads.payments" in loaded
    assert not {"consistency", "portal", "agents"} & set(loaded)
