"""What a thread is waiting for, in a sentence, and what an operator can do about it."""

import contextlib
from dataclasses import dataclass
from typing import Any

from django.db.models.functions import Now
from django.template.defaultfilters import pluralize
from django.urls import reverse

from consistency.approvals.actions import open_actions_among
from consistency.base.connections.loops import run_sync
from consistency.base.values.errors import UnreadableValue
from consistency.models import Effect, Graph, PendingAction, Quarantine, Run, Thread, Worker
from consistency.queue.workers import served_graphs
from consistency.records.installation.restores import is_held
from portal.admin.showing import duration
from portal.deployment import deployments
from portal.masking import Mask
from portal.monitoring.present import SILENT_AFTER
from portal.text import exact_time


@dataclass(frozen=True)
class Remedy:
    label: str
    url: str
    permission: str


@dataclass(frozen=True)
class Waiting:
    sentence: str
    # The status whose colour it takes.
    tone: str
    detail: str = ""
    remedy: Remedy | None = None


def waiting_of(thread: Thread, head: Any, last: Run | None, at: list[str], mask: Mask) -> Waiting:
    """`head` is the next run, with the database's time as `now`. `at` lists the next nodes."""
    place = f" at {', '.join(at)}" if at else ""
    if head and head.status == "running":
        return _running(head, place)
    unknown = Effect.objects.filter(status="unknown", uses__thread=thread, uses__is_open=True)
    if effect := unknown.only("name").first():
        return Waiting(
            f"It waits for someone to find out whether {effect.name} happened.",
            "error",
            "Nothing is sent again, and the thread takes no runs, until that is settled.",
            Remedy("Settle it", reverse("effect", args=[effect.id]), "consistency.view_effect"),
        )
    if head and thread.status == "busy":
        return _queued(head)
    if quarantine := Quarantine.objects.filter(thread=thread).first():
        return Waiting(
            "It waits for code that fits its stored state.",
            "error",
            f"{quarantine.error}: {quarantine.message}",
            Remedy(
                "See what does not fit",
                reverse("quarantined", args=[thread.id]),
                "consistency.view_statemigration",
            ),
        )
    questions = PendingAction.objects.filter(thread=thread, status="pending").order_by("id")
    if action := questions.defer("question").first():
        return _asking(action, questions.count(), mask)
    if thread.status == "error" and last:
        return Waiting(f"Its last run failed{place}, and it waits for a retry.", "error")
    if at:
        return Waiting(f"It has stopped{place}, and waits for a run to go on.", "idle")
    return Waiting("It has nothing to do, and waits for its client's next run.", "idle")


def _running(run: Any, place: str) -> Waiting:
    worker = Worker.objects.filter(id=run.worker_id).annotate(now=Now()).first()
    name = f"{worker.host} (process {worker.pid})" if worker else "unknown"
    if worker is None or (worker.now - worker.heartbeat_at).total_seconds() > SILENT_AFTER:
        silence = f" for {duration(worker.now - worker.heartbeat_at)}" if worker else ""
        return Waiting(
            f"It is stuck{place}: its worker has been silent{silence}.",
            "error",
            f"The worker is {name}. Another worker takes over when this one's lease runs out.",
            Remedy(
                "Take it over now",
                reverse("take-over", args=[run.thread_id, run.fence]),
                "consistency.change_run",
            ),
        )
    if run.stop:
        return Waiting(f"Its run has been told to stop, and waits for its step{place}.", "pending")
    detail = f"Attempt {run.attempt}, on {name}. Begun {duration(run.now - run.started_at)} ago."
    return Waiting(f"It is running{place}.", "running", detail)


def _queued(run: Any) -> Waiting:
    name = run.graph_id
    graph = Remedy("Open the graph", reverse("graph", args=[name]), "consistency.view_graph")
    deployment = deployments().get(name)
    if deployment is None:
        return Waiting(f"It waits for the graph {name}, which is not deployed.", "error")
    if Graph.objects.filter(graph_id=name, is_paused=True).exists():
        return Waiting(f"It waits for the graph {name} to be resumed.", "pending", remedy=graph)
    if run_sync(is_held(run.id)):
        remedy = Remedy("See what is held", reverse("restore"), "consistency.change_installation")
        why = "The database was restored from a backup, so this run could repeat work already done."
        return Waiting("It waits for an admin to confirm the restore.", "error", why, remedy)
    if run.due_at > run.now:
        why = "to try its run again" if run.failures else "when its run is due"
        return Waiting(f"It waits until {exact_time(run.due_at)}, {why}.", "pending")
    if name not in run_sync(served_graphs()):
        return Waiting(
            f"It waits for a worker, and none serves {name}.",
            "error",
            f"Start one for the queue {deployment.options.queue} with interlock worker.",
        )
    running = Run.objects.filter(status="running", finished_at=None, graph_id=name)
    if (limit := deployment.concurrency) and running.count() >= limit:
        sentence = f"It waits its turn: {name} runs at most {limit} at a time."
        return Waiting(sentence, "pending", remedy=graph)
    which = "whose code fits its state" if run.only_for else "that is free"
    return Waiting(f"It waits for a worker {which}.", "pending")


def _asking(action: PendingAction, count: int, mask: Mask) -> Waiting:
    who = "someone"
    for each in run_sync(open_actions_among([action.id])):
        with contextlib.suppress(UnreadableValue):
            who = each.needs.awaited_in_words or who
    others = f", and {count - 1} other question{pluralize(count - 1)}" if count > 1 else ""
    return Waiting(
        f"It waits for {who} to decide {mask.text(action.name)}{others}.",
        "pending",
        f"It expires at {exact_time(action.expires_at)}." if action.expires_at else "",
        Remedy("Decide", reverse("action", args=[action.id]), "consistency.view_pendingaction"),
    )
