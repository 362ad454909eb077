from django.contrib import admin
from django.urls import path

from portal.api.routes import api

urlpatterns = [
    path("admin/", admin.site.urls),
    path("", api.urls),
]
