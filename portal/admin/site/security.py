"""The Content Security Policy, and the lockout after too many wrong passwords."""

import unicodedata
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.deprecation import MiddlewareMixin

# The admin theme's Alpine.js compiles its attributes, and the theme writes its colours inline.
POLICY = (
    "default-src 'self'; script-src 'self' 'unsafe-eval'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; object-src 'none'; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'none'"
)


class ContentPolicyMiddleware(MiddlewareMixin):
    def process_response(self, request: HttpRequest, response: HttpResponse) -> HttpResponse:
        response.headers.setdefault("Content-Security-Policy", POLICY)
        return response


def locked_out(request: HttpRequest, *_: Any) -> HttpResponse:
    return render(request, "portal/locked_out.html", status=429)


def login_name(request: HttpRequest, credentials: dict[str, Any] | None) -> str:
    """Normalised as the login form does, or each spelling of a name would get its own tries."""
    typed = (credentials or {}).get("username") or request.POST.get("username", "")
    return unicodedata.normalize("NFKC", typed.strip()).replace("\0", "")[:150]
