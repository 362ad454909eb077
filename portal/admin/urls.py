"""Everything under `/admin/`."""

from django.contrib import admin
from django.urls import path

# Importing these registers their models. Only the web process needs them.
import portal.admin.access.clients
import portal.admin.inbox.rules
import portal.admin.notices.destinations
import portal.admin.notices.log
import portal.admin.runs.crons
import portal.admin.runs.listing
import portal.admin.threads.listing  # noqa: F401
from portal.admin.access.people import change_own_password
from portal.admin.api_reference import api_reference, api_schema
from portal.admin.audit_log import audit_entry, audit_log
from portal.admin.effects.ledger import ledger
from portal.admin.effects.page import effect_page
from portal.admin.effects.unfinished import unfinished_list, unfinished_page
from portal.admin.graphs.listing import graphs
from portal.admin.graphs.page import graph_page
from portal.admin.inbox.action import action_page, action_status, next_action
from portal.admin.inbox.bulk import bulk
from portal.admin.inbox.listing import inbox
from portal.admin.monitoring.locks import locks, take_over_page
from portal.admin.monitoring.overview import overview
from portal.admin.monitoring.restore import restore_page
from portal.admin.pages import staff_page
from portal.admin.runs.failures import failures_page
from portal.admin.runs.operations import OPERATE
from portal.admin.site.navigation import count_fragment
from portal.admin.threads.steering import continue_thread, edit_page, fork_page
from portal.admin.versions.backfills import migration_history, migrations_page
from portal.admin.versions.correcting import correction_page
from portal.admin.versions.quarantine import quarantine_list, quarantined_thread

VIEW_ACTIONS = "consistency.view_pendingaction"
VIEW_AUDIT = "consistency.view_auditentry"
VIEW_MIGRATIONS = "consistency.view_statemigration"
VIEW_LOCKS = "consistency.view_worker"
STEER = ("consistency.view_thread", "consistency.change_thread")
DECIDE = "consistency.decide_pendingaction"

urlpatterns = [
    path("", staff_page(overview)),
    path("inbox/", staff_page(inbox, VIEW_ACTIONS), name="inbox"),
    path("inbox/<int:action_id>/", staff_page(action_page, VIEW_ACTIONS), name="action"),
    path("inbox/<int:action_id>/next/", staff_page(next_action, VIEW_ACTIONS), name="next-action"),
    path(
        "inbox/<int:action_id>/status/<int:revision>/",
        staff_page(action_status, VIEW_ACTIONS),
        name="action-status",
    ),
    path("inbox/bulk/", staff_page(bulk, VIEW_ACTIONS, DECIDE), name="bulk"),
    path("effects/", staff_page(ledger, "consistency.view_effect"), name="effects"),
    path(
        "effects/<int:effect_id>/",
        staff_page(effect_page, "consistency.view_effect"),
        name="effect",
    ),
    path("unfinished/", staff_page(unfinished_list, VIEW_ACTIONS), name="unfinished"),
    path(
        "unfinished/<int:action_id>/",
        staff_page(unfinished_page, VIEW_ACTIONS),
        name="unfinished-action",
    ),
    path("locks/", staff_page(locks, VIEW_LOCKS), name="locks"),
    path(
        "locks/<int:thread>/<int:fence>/",
        staff_page(take_over_page, VIEW_LOCKS, "consistency.change_run"),
        name="take-over",
    ),
    path("restore/", staff_page(restore_page, "consistency.change_installation"), name="restore"),
    path("counts/<slug:page>/", staff_page(count_fragment), name="count"),
    path("graphs/", staff_page(graphs, "consistency.view_graph"), name="graphs"),
    path("migrations/", staff_page(migrations_page, VIEW_MIGRATIONS), name="migrations"),
    path("migrations/history/", staff_page(migration_history, VIEW_MIGRATIONS), name="migrated"),
    path("migrations/quarantine/", staff_page(quarantine_list, VIEW_MIGRATIONS), name="quarantine"),
    path(
        "migrations/quarantine/<int:thread>/",
        staff_page(quarantined_thread, VIEW_MIGRATIONS),
        name="quarantined",
    ),
    path(
        "migrations/quarantine/<int:thread>/correct/",
        staff_page(correction_page, VIEW_MIGRATIONS, *STEER),
        name="correct-thread",
    ),
    path("graphs/<path:name>/", staff_page(graph_page, "consistency.view_graph"), name="graph"),
    path("failures/", staff_page(failures_page, "consistency.view_run"), name="failures"),
    path("threads/<int:key>/edit/", staff_page(edit_page, *STEER), name="edit-thread"),
    path("threads/<int:key>/fork/", staff_page(fork_page, *STEER), name="fork-thread"),
    path(
        "threads/<int:key>/continue/",
        staff_page(continue_thread, "consistency.view_thread", OPERATE),
        name="continue-thread",
    ),
    path("audit/", staff_page(audit_log, VIEW_AUDIT), name="audit"),
    path("audit/<int:position>/", staff_page(audit_entry, VIEW_AUDIT), name="audit-entry"),
    path("password_change/", staff_page(change_own_password)),
    path("api/", staff_page(api_reference), name="api-reference"),
    path("api/openapi.json", staff_page(api_schema), name="api-schema"),
    path("", admin.site.urls),
]
