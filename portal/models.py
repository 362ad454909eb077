"""Where Django finds the models, which live with their subjects."""

from portal.access.models import ApiKey

__all__ = ["ApiKey"]
