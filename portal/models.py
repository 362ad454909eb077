"""Where Django finds the models, which live with their subjects."""

from portal.access.models import ApiKey
from portal.notices.models import Delivery, Destination, Notice

__all__ = ["ApiKey", "Delivery", "Destination", "Notice"]
