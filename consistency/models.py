"""Where Django finds the models, which live with their subjects."""

from consistency.approvals.models import Approval, ApprovalUse, Decision, PendingAction, Rule
from consistency.effects.models import Effect, EffectEvent, EffectUse, KeySeries
from consistency.records.audit.models import AuditDetail, AuditEntry, AuditLink
from consistency.records.encryption_keys import KeyInUse
from consistency.records.incidents.models import IncidentCount
from consistency.records.installation.models import Installation
from consistency.records.runs.models import Attempt, Graph, Run, Worker
from consistency.records.threads.models import Client, RequestKey, Thread
from consistency.storage.archives.models import Archive
from consistency.storage.checkpoints.models import Blob, Checkpoint, GraphShape, PendingWrite
from consistency.unfinished.models import DueEffect
from consistency.versions.models import Backfill, Quarantine, StateMigration
