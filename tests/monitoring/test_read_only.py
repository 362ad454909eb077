"""No form of Django's can change a model that holds a guarantee, not even for a superuser."""

import pytest
from django.contrib import admin
from django.contrib.auth.models import User
from django.test import RequestFactory

import portal.admin.urls  # noqa: F401
from tests.support.browser import Operator

# Every other model is read-only, so that a new one has to be named here to be anything else.
CHANGEABLE = {
    "auth.Group": {"add", "change", "delete"},
    "auth.User": {"add", "change", "delete"},
    "consistency.Client": {"add", "change"},
    "consistency.Rule": {"add", "change", "delete"},
    "portal.ApiKey": {"add", "change"},
    "portal.Cron": {"change", "delete"},
    "portal.Destination": {"add", "change", "delete"},
}
ADMINS = {model._meta.label: each for model, each in admin.site._registry.items()}


@pytest.mark.parametrize("label", sorted({*ADMINS, "consistency.Run", "consistency.Thread"}))
def test_only_settings_can_be_changed_in_the_admin(label):
    request = RequestFactory().get("/")
    request.user = User(is_superuser=True, is_staff=True)
    model_admin, may = ADMINS[label], CHANGEABLE.get(label, set())

    allowed = {verb for verb, is_on in model_admin.get_model_perms(request).items() if is_on}

    assert allowed - {"view"} <= may
    assert "delete" in may or "delete_selected" not in model_admin.get_actions(request)
    assert not model_admin.inlines and not model_admin.list_editable


def test_posting_to_djangos_forms_changes_no_thread_or_run(cluster):
    superuser, thread = Operator(cluster), cluster.new_thread()
    cluster.sdk.runs.wait(thread, "refunds", input={"given": {"customer": "Sam"}})
    (keys,) = cluster.sql(
        "SELECT id AS thread, last_run AS run FROM consistency_thread WHERE thread_id = %s", thread
    )
    for model, key in keys._asdict().items():
        path, row = f"/admin/consistency/{model}/", f"SELECT * FROM consistency_{model} WHERE id=%s"
        before = cluster.sql(row, key)

        assert superuser.post(f"{path}add/").status_code == 403
        assert superuser.post(f"{path}{key}/delete/", post="yes").status_code == 403
        superuser.post(f"{path}{key}/change/", status="error", _save="Save")
        superuser.post(path, action="delete_selected", _selected_action=key, post="yes")

        assert cluster.sql(row, key) == before
