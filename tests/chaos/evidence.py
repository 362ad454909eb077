"""All that the checker is given, and the kinds of violation that it reports."""

import json
from dataclasses import asdict, dataclass, field

from tests.chaos.nodes import PROVIDERS


class Violation(str):
    """A kind of violation. Declaring one adds its line to the report."""

    kinds = []

    def __init__(self, _):
        self.kinds.append(self)


LOST_RUN = Violation("runs lost")
STUCK_RUN = Violation("runs stuck")
FAILED_RUN = Violation("runs failed or stopped without cause")
EXTRA_RUN = Violation("runs that no client asked for")
LOST_UPDATE = Violation("updates lost")
DOUBLED_UPDATE = Violation("updates doubled")
FORK = Violation("forked histories")
FALSE_SUCCESS = Violation("false successes")
WRONG_ANSWER = Violation("answers given to the wrong question")
GATE_PASSED = Violation("gates passed unasked")
DUPLICATE_EFFECT = {name: Violation(f"duplicate effects, {name} provider") for name in PROVIDERS}
MISSING_EFFECT = {name: Violation(f"missing effects, {name} provider") for name in PROVIDERS}
UNREADABLE = Violation("threads that cannot be read")
SENT_WHILE_HELD = Violation("effects sent by a restored database before it was confirmed")
SURPRISE = Violation("unexpected replies or exits")
TOO_LITTLE = Violation("too little work or too few faults")


@dataclass
class Request:
    """A run that a client asked for, and what it was told. `op` is its Idempotency-Key."""

    op: str
    body: dict
    notes: dict = field(default_factory=dict)
    run_id: str | None = None
    refusal: int | None = None
    result: dict | None = None

    @property
    def error(self):
        return (self.result or {}).get("__error__", {}).get("error")

    @property
    def told_log(self):
        return (self.result or {}).get("log", [])


@dataclass
class Thread:
    id: str
    workload: str
    # The clients' history.
    requests: list[Request] = field(default_factory=list)
    surprises: list[str] = field(default_factory=list)
    is_played_out: bool = False
    # It was in use while the database lost commits, so what its clients were told may be undone.
    is_set_back: bool = False
    # Why it could not be read at the end.
    fault: str = ""
    # What the API returns at the end.
    status: str = ""
    values: dict = field(default_factory=dict)
    runs: list[dict] = field(default_factory=list)
    checkpoints: list[dict] = field(default_factory=list)
    # The providers' records.
    charges: list[dict] = field(default_factory=list)

    @property
    def log(self):
        return self.values.get("log", [])

    @property
    def accepted(self):
        return [request for request in self.requests if request.run_id]

    @property
    def ended(self):
        return [request for request in self.accepted if request.result is not None]

    @property
    def turns(self):
        return [request for request in self.accepted if "input" in request.body]

    def status_of(self, request):
        return next((run["status"] for run in self.runs if run["run_id"] == request.run_id), None)

    def charges_of(self, turn, provider):
        return [c for c in self.charges if (c["booking_id"], c["provider"]) == (turn.op, provider)]

    def logged(self, turn, *nodes):
        for node in nodes:
            if f"{turn.op}:{node}" not in self.log:
                yield LOST_UPDATE, f"{turn.op}:{node} is not in the final state"

    def each_turn_logged(self, *nodes, are_told=True):
        """`are_told`: the result of a turn's first run must already show them all."""
        for turn in self.turns:
            yield from self.logged(turn, *nodes)
            untold = {f"{turn.op}:{node}" for node in nodes} - set(turn.told_log)
            if are_told and untold and turn.result is not None and not turn.error:
                yield FALSE_SUCCESS, f"{turn.op} was reported done without {sorted(untold)}"

    def counted_each_turn(self):
        count, turns = self.values.get("count", 0), len(self.turns)
        if count != turns:
            yield LOST_UPDATE if count < turns else DOUBLED_UPDATE, f"{turns} turns counted {count}"


@dataclass
class Evidence:
    seed: int
    wanted_runs: int
    # How many of each kind must strike.
    wanted_faults: dict[str, int]
    seconds: float = 0
    threads: list[Thread] = field(default_factory=list)
    # Each has a `kind`, a time `at`, and how many runs or requests it caught `in_flight`.
    faults: list[dict] = field(default_factory=list)
    # The operator's verdicts: whether each unknown effect had happened.
    verdicts: list[bool] = field(default_factory=list)
    sent_while_held: list[str] = field(default_factory=list)
    surprises: list[str] = field(default_factory=list)

    def save(self, path):
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path):
        evidence = cls(**json.loads(path.read_text()))
        evidence.threads = [Thread(**thread) for thread in evidence.threads]
        for thread in evidence.threads:
            thread.requests = [Request(**request) for request in thread.requests]
        return evidence
