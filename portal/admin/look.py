"""The admin's title and navigation. Settings import this, so it must not import models."""

UNFOLD = {"SITE_TITLE": "Interlock", "SITE_HEADER": "Interlock"}
