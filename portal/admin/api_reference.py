"""The OpenAPI docs for staff. The API's copy needs a key header, which browsers cannot send."""

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.urls import reverse
from ninja.responses import NinjaJSONEncoder

from portal.api.routes import api


def api_reference(request: HttpRequest) -> HttpResponse:
    # Without `validatorUrl: null`, Swagger UI may send the schema's address to swagger.io.
    options = {"url": reverse("api-schema"), "layout": "BaseLayout", "validatorUrl": None}
    return render(request, "portal/api_reference.html", {"options": options})


def api_schema(request: HttpRequest) -> HttpResponse:
    return JsonResponse(api.get_openapi_schema(), encoder=NinjaJSONEncoder)
