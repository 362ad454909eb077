"""Judges a chaos run by its evidence alone: `python -m tests.chaos.checker evidence.json`.

It imports nothing from the product, and asks no server anything.
"""

import sys
from collections import Counter
from pathlib import Path

from tests.chaos import evidence as kinds
from tests.chaos.evidence import Evidence, Violation
from tests.chaos.workloads import workloads

WORKLOADS = workloads()
EXAMPLES = 3


def violations(evidence):
    """A list of `(kind, detail)`."""
    found = [(kinds.SURPRISE, surprise) for surprise in evidence.surprises]
    found += [(kinds.SENT_WHILE_HELD, op) for op in evidence.sent_while_held]
    for thread in evidence.threads:
        found += [(kind, f"{thread.id}: {detail}") for kind, detail in check_thread(thread)]
    return found + list(check_coverage(evidence))


def check_thread(thread):
    if thread.fault:
        yield kinds.UNREADABLE, thread.fault
    if thread.is_set_back:
        yield from check_set_back(thread)
        return
    yield from check_runs(thread)
    yield from check_state(thread)
    yield from check_history(thread)
    if thread.is_played_out:  # Otherwise it is reported as stuck, and is bound to lack things.
        yield from WORKLOADS[thread.workload].check(thread)


def check_set_back(thread):
    """What holds even though acknowledged commits were lost."""
    if thread.status == "busy" or not thread.is_played_out:
        yield kinds.STUCK_RUN, f"the thread is {thread.status}, and has not come to rest"
    yield from check_doubles(thread)
    yield from check_history(thread)
    keyed = Counter(c["booking_id"] for c in thread.charges if c["provider"] == "deduplicating")
    for op, times in keyed.items():
        if times > 1:
            yield kinds.DUPLICATE_EFFECT["deduplicating"], f"{op} was charged {times} times"
    if check := getattr(WORKLOADS[thread.workload], "check_set_back", None):
        yield from check(thread)


def check_runs(thread):
    yield from ((kinds.SURPRISE, surprise) for surprise in thread.surprises)
    if thread.status not in ("idle", "interrupted") or not thread.is_played_out:
        yield kinds.STUCK_RUN, f"the thread is {thread.status}, or its clients never finished"
    for request in thread.accepted:
        status, cancel = thread.status_of(request), request.notes.get("cancel")
        if status is None:
            if cancel != "rollback":
                yield kinds.LOST_RUN, f"{request.op} was accepted, and the API does not list it"
        elif status in ("pending", "running"):
            yield kinds.STUCK_RUN, f"{request.op} is still {status}"
        elif request.error:
            if request.error != "OutcomeUnknown" or status != "error":
                yield kinds.FAILED_RUN, f"{request.op} is {status}, and was told {request.result}"
        elif status != "success" and not (cancel and status == "interrupted"):
            kind = kinds.FAILED_RUN if request.result is None else kinds.FALSE_SUCCESS
            yield kind, f"{request.op} ended as {status}, and its client was not told"

    # Settling an unknown outcome carries a failed run on as a new one, with the same metadata.
    allowed = Counter(request.op for request in thread.requests if not request.refusal)
    allowed.update(run["op"] for run in thread.runs if run["status"] == "error")
    # So does a decision.
    allowed.update(request.op for request in thread.requests if request.notes.get("votes"))
    for op in Counter(run["op"] for run in thread.runs) - allowed:
        yield kinds.EXTRA_RUN, f"{op} has a run too many"


def check_doubles(thread):
    for field in ("log", "receipts"):
        for entry, times in Counter(thread.values.get(field, [])).items():
            if times > 1:
                yield kinds.DOUBLED_UPDATE, f"{entry} is in the state {times} times"


def check_state(thread):
    yield from check_doubles(thread)
    for request in thread.ended:
        if gone := set(request.told_log) - set(thread.log):
            yield kinds.FALSE_SUCCESS, f"{request.op} was shown {sorted(gone)}, which did not last"


def check_history(thread):
    """The checkpoints of each namespace must form one chain, but where a client has forked it."""
    known = {(each["ns"], each["id"]) for each in thread.checkpoints}
    children = Counter((each["ns"], each["parent"]) for each in thread.checkpoints)
    forks = Counter(request.body.get("checkpoint_id", "") for request in thread.requests)
    for (ns, parent), count in children.items():
        if count > 1 + forks[parent]:
            yield kinds.FORK, f"checkpoint {parent} has {count} children"
        elif parent and (ns, parent) not in known:
            yield kinds.FORK, f"checkpoint {parent} has a child, and is not in the history"
    if thread.log and not known:
        yield kinds.FORK, "the thread has state and no history"


def check_coverage(evidence):
    done = completed(evidence)
    if done.total() < evidence.wanted_runs:
        yield kinds.TOO_LITTLE, f"{done.total()} runs completed, of {evidence.wanted_runs}"
    for name in WORKLOADS.keys() - done.keys():
        yield kinds.TOO_LITTLE, f"no run of {name} completed"
    for kind, short in (Counter(evidence.wanted_faults) - struck(evidence)).items():
        yield kinds.TOO_LITTLE, f"{kind} struck {short} times too few"


def completed(evidence):
    """By workload, the runs that succeeded and whose clients heard so."""
    return Counter(
        thread.workload
        for thread in evidence.threads
        for request in thread.ended
        if thread.status_of(request) == "success"
    )


def struck(evidence):
    return Counter(fault["kind"] for fault in evidence.faults if fault["in_flight"])


def report(evidence):
    """Print the findings, and return the exit status."""

    def listed(counts):
        return ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))

    threads, found = evidence.threads, violations(evidence)
    accepted = sum(len(thread.accepted) for thread in threads)
    endings = Counter(
        thread.status_of(r) or "deleted" for thread in threads for r in thread.accepted
    )
    charges = Counter(charge["provider"] for thread in threads for charge in thread.charges)
    print(
        f"Seed {evidence.seed}: {accepted} runs, {len(threads)} threads, {evidence.seconds:.0f} s"
    )
    print(f"Endings: {listed(endings)}")
    print(f"Completed: {listed(completed(evidence))}")
    print(f"Charges: {listed(charges)}")
    print(f"Threads set back by lost commits: {sum(thread.is_set_back for thread in threads)}")
    print(f"Unknown outcomes settled: {len(evidence.verdicts)} ({sum(evidence.verdicts)} happened)")
    print("\nFaults that struck (and the runs or requests that they caught in flight)")
    for kind in evidence.wanted_faults:
        caught = sum(fault["in_flight"] for fault in evidence.faults if fault["kind"] == kind)
        print(f"{struck(evidence)[kind]:6}  {kind} ({caught})")
    print("\nViolations")
    for kind in Violation.kinds:
        details = [detail for each, detail in found if each == kind]
        print(f"{len(details):6}  {kind}", *details[:EXAMPLES], sep="\n          ")
    print("\nFAILED" if found else "\nPASSED")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(report(Evidence.load(Path(sys.argv[1]))))
