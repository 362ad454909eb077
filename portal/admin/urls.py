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
from portal.admin.pages import route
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
VIEW_EFFECTS = "consistency.view_effect"
VIEW_GRAPHS = "consistency.view_graph"
VIEW_THREADS = "consistency.view_thread"
VIEW_LOCKS = "consistency.view_worker"
STEER = (VIEW_THREADS, "consistency.change_thread")
DECIDE = "consistency.decide_pendingaction"

urlpatterns = [
    route("", overview),
    route("inbox/", inbox, VIEW_ACTIONS, name="inbox"),
    route("inbox/<int:action_id>/", action_page, VIEW_ACTIONS, name="action"),
    route("inbox/<int:action_id>/next/", next_action, VIEW_ACTIONS, name="next-action"),
    route(
        "inbox/<int:action_id>/status/<int:revision>/",
        action_status,
        VIEW_ACTIONS,
        name="action-status",
    ),
    route("inbox/bulk/", bulk, VIEW_ACTIONS, DECIDE, name="bulk"),
    route("effects/", ledger, VIEW_EFFECTS, name="effects"),
    route("effects/<int:effect_id>/", effect_page, VIEW_EFFECTS, name="effect"),
    route("unfinished/", unfinished_list, VIEW_ACTIONS, name="unfinished"),
    route("unfinished/<int:action_id>/", unfinished_page, VIEW_ACTIONS, name="unfinished-action"),
    route("locks/", locks, VIEW_LOCKS, name="locks"),
    route("locks/<int:thread>/<int:fence>/", take_over_page, VIEW_LOCKS, OPERATE, name="take-over"),
    route("restore/", restore_page, "consistency.change_installation", name="restore"),
    route("counts/<slug:page>/", count_fragment, name="count"),
    route("graphs/", graphs, VIEW_GRAPHS, name="graphs"),
    route("migrations/", migrations_page, VIEW_MIGRATIONS, name="migrations"),
    route("migrations/history/", migration_history, VIEW_MIGRATIONS, name="migrated"),
    route("migrations/quarantine/", quarantine_list, VIEW_MIGRATIONS, name="quarantine"),
    route(
        "migrations/quarantine/<int:thread>/",
        quarantined_thread,
        VIEW_MIGRATIONS,
        name="quarantined",
    ),
    route(
        "migrations/quarantine/<int:thread>/correct/",
        correction_page,
        VIEW_MIGRATIONS,
        *STEER,
        name="correct-thread",
    ),
    route("graphs/<path:name>/", graph_page, VIEW_GRAPHS, name="graph"),
    route("failures/", failures_page, "consistency.view_run", name="failures"),
    route("threads/<int:key>/edit/", edit_page, *STEER, name="edit-thread"),
    route("threads/<int:key>/fork/", fork_page, *STEER, name="fork-thread"),
    route(
        "threads/<int:key>/continue/",
        continue_thread,
        VIEW_THREADS,
        OPERATE,
        name="continue-thread",
    ),
    route("audit/", audit_log, VIEW_AUDIT, name="audit"),
    route("audit/<int:position>/", audit_entry, VIEW_AUDIT, name="audit-entry"),
    route("password_change/", change_own_password),
    route("api/", api_reference, name="api-reference"),
    route("api/openapi.json", api_schema, name="api-schema"),
    path("", admin.site.urls),
]
