"""Where Django finds the models, which live with their subjects."""

from consistency.approvals.models import Approval, ApprovalUse, Decision, PendingAction, Rule
from consistency.archive.models import Archive
from consistency.audit.models import AuditDetail, AuditEntry, AuditLink
from consistency.checkpoints.models import Blob, Checkpoint, GraphShape, PendingWrite
from consistency.effects.models import Effect, EffectEvent, EffectUse, KeySeries
from consistency.encryption.models import KeyInUse
from consistency.installation.models import Installation
from consistency.locks.models import IncidentCount
from consistency.runs.models import Attempt, Graph, Run, Worker
from consistency.threads.models import Client, RequestKey, Thread
from consistency.unfinished.models import DueEffect
from consistency.versions.models import Backfill, Quarantine, StateMigration

__all__ = [
    "Approval",
    "ApprovalUse",
    "Archive",
    "Attempt",
    "AuditDetail",
    "AuditEntry",
    "AuditLink",
    "Backfill",
    "Blob",
    "Checkpoint",
    "Client",
    "Decision",
    "DueEffect",
    "Effect",
    "EffectEvent",
    "EffectUse",
    "Graph",
    "GraphShape",
    "IncidentCount",
    "Installation",
    "KeyInUse",
    "KeySeries",
    "PendingAction",
    "PendingWrite",
    "Quarantine",
    "RequestKey",
    "Rule",
    "Run",
    "StateMigration",
    "Thread",
    "Worker",
]
