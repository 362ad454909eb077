from datetime import datetime

import pytest

from consistency.base.errors import Invalid
from portal.schedules.timing import Timing


def firings(schedule, start, count):
    timing, moment = Timing(schedule, "europe/paris"), datetime.fromisoformat(f"{start}Z")
    return [f"{(moment := timing.next_after(moment)):%d %H:%M}" for _ in range(count)]


def test_time_that_clocks_skip_fires_as_they_jump():
    assert firings("30 2 * * *", "2027-03-27T00:00", 3) == ["27 01:30", "28 01:00", "29 00:30"]


def test_time_that_clocks_repeat_fires_once():
    assert firings("30 2 * * *", "2027-10-30T12:00", 2) == ["31 00:30", "01 01:30"]
    assert firings("30 2 * * *", "2027-10-31T01:10", 1) == ["01 01:30"]
    assert firings("@hourly", "2027-10-30T23:30", 3) == ["31 00:00", "31 01:00", "31 02:00"]


@pytest.mark.parametrize("schedule", ["", "* * * * * *", "61 * * * *", "0 0 30 2 *", "daily"])
def test_schedule_that_cannot_fire_is_refused(schedule):
    with pytest.raises(Invalid, match="schedule: "):
        firings(schedule, "2027-01-01T00:00", 1)
