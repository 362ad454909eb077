from django.urls import include, path
from django.views.generic import RedirectView

from portal.api.routes import api

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:index")),
    path("admin/", include("portal.admin.urls")),
    path("", api.urls),
]
