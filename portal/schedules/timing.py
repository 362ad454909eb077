"""When a cron fires."""

import functools
from dataclasses import dataclass
from datetime import UTC, datetime
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from consistency.base.errors import Invalid

NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


@dataclass(frozen=True)
class Timing:
    schedule: str
    timezone: str = "UTC"
    end_time: datetime | None = None
    enabled: bool = True

    def next_after(self, moment: datetime) -> datetime | None:
        """The next firing, if there is one. Raises `Invalid` for an impossible schedule."""
        # In the hour that clocks repeat, the library may name a time that has already passed.
        times = (each.astimezone(UTC) for each in self._times(moment))
        upcoming = next((each for each in times if each > moment), None)
        if upcoming is None:
            raise Invalid("schedule: no date matches it.")
        has_ended = self.end_time is not None and upcoming > self.end_time
        return upcoming if self.enabled and not has_ended else None

    def in_words(self) -> str:
        return self._times(datetime.now(UTC)).explain()

    def _times(self, after: datetime) -> CronSim:
        zone = _zones().get(self.timezone.strip().lower())
        if zone is None:
            raise Invalid(f"timezone: {self.timezone!r} is not a name such as Europe/Paris.")
        expression = NICKNAMES.get(self.schedule.strip().lower(), self.schedule)
        try:
            # Libraries disagree on whether a sixth field is the first, and means seconds.
            if len(expression.split()) != 5:
                raise CronSimError("Expected five fields: minute, hour, day, month and weekday")
            return CronSim(expression, after.astimezone(ZoneInfo(zone)))
        except CronSimError as error:
            raise Invalid(f"schedule: {error}.") from error


@functools.cache
def _zones() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones() - {"localtime"}}
