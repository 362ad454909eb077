"""The admin's title and colours. Settings import this, so it must not import models."""

from typing import Any

_TEAL = {
    "50": "#f0fdfa",
    "100": "#ccfbf1",
    "200": "#99f6e4",
    "300": "#5eead4",
    "400": "#2dd4bf",
    "500": "#14b8a6",
    "600": "#0f766e",
    "700": "#115e59",
    "800": "#134e4a",
    "900": "#0b3b38",
    "950": "#042f2e",
}

UNFOLD: dict[str, Any] = {
    "SITE_TITLE": "Interlock",
    "SITE_HEADER": "Interlock",
    "SITE_SYMBOL": "lock",
    "SITE_URL": None,
    "SITE_FAVICONS": [{"rel": "icon", "href": "/static/portal/icon.svg"}],
    "STYLES": ["/static/portal/admin.css", "/static/portal/console.css"],
    "SCRIPTS": ["/static/portal/live.js", "/static/portal/keys.js"],
    "COLORS": {"primary": _TEAL},
    "SIDEBAR": {"navigation": "portal.admin.site.navigation.sidebar"},
}
