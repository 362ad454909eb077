"""Where Django finds the models, which live with their subjects."""

from consistency.approvals.models import Decision, PendingAction
from consistency.checkpoints.models import Blob, Checkpoint, GraphShape, PendingWrite
from consistency.effects.models import Effect, EffectEvent, EffectUse
from consistency.runs.models import Attempt, Graph, Run, Worker
from consistency.threads.models import Client, RequestKey, Thread

__all__ = [
    "Attempt",
    "Blob",
    "Checkpoint",
    "Client",
    "Decision",
    "Effect",
    "EffectEvent",
    "EffectUse",
    "Graph",
    "GraphShape",
    "PendingAction",
    "PendingWrite",
    "RequestKey",
    "Run",
    "Thread",
    "Worker",
]
