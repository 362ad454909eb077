"""Old names of time zones, such as Asia/Calcutta, which newer systems leave out."""

from importlib import resources
from pathlib import Path

SYSTEM_ZONES = Path("/usr/share/zoneinfo")


def name_on_this_system(zone: str) -> str:
    """Django refuses a `TIME_ZONE` that the system lacks, even if the tzdata package has it."""
    if (SYSTEM_ZONES / zone).exists():
        return zone
    lines = resources.files("tzdata.zoneinfo").joinpath("tzdata.zi").read_text().splitlines()
    links = (line.split() for line in lines if line.startswith("L "))
    return next((current for _, current, old in links if old == zone), zone)
