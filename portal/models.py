"""Imports the models for Django to find. Each is defined in the folder of its subject."""

from portal.access.models import ApiKey, SessionEpoch
from portal.assistants.models import Assistant, AssistantVersion
from portal.monitoring.models import Tally, TallyMark
from portal.notices.models import Delivery, Destination, Notice
from portal.schedules.models import Cron
from portal.startup.models import Writer
from portal.store.models import StoreItem
