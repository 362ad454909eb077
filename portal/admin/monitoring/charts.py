"""Columns for `parts/charts.html`, a chart over time with no script and no style attribute."""

from collections.abc import Callable
from dataclasses import dataclass

from django.utils import timezone

from portal.admin.showing import span
from portal.monitoring.past import Period


@dataclass(frozen=True)
class Chart:
    title: str
    period: Period
    values: list[float]
    # `sum` for counts of events, `max` for levels such as the queue's depth.
    summary: Callable[[list[float]], float] = sum
    tone: str = ""
    link: str = ""
    is_seconds: bool = False

    @property
    def figure(self) -> str:
        return self._format(self.summary(self.values))

    @property
    def caption(self) -> str:
        return "at most" if self.summary is max else "in all"

    @property
    def scale(self) -> str:
        """The value of the tallest column, unless `figure` already shows that value."""
        if self.summary is max or not any(self.values):
            return ""
        per = "min" if self.period.name == "hour" else "30 min"
        return f"peak {self._format(max(self.values))}/{per}"

    @property
    def columns(self) -> list[tuple[int, str, str, str]]:
        """Place, top, height and tooltip of each column. Any value above zero can be seen."""
        columns, peak = [], max(self.values)
        for slot, value in enumerate(self.values):
            if value:
                height = max(2, 100 * value / peak)
                moment = timezone.localtime(self.period.start + slot * self.period.step)
                tip = f"{moment:%H:%M}: {self._format(value)}"
                columns.append((slot, f"{100 - height:.1f}", f"{height:.1f}", tip))
        return columns

    def _format(self, value: float) -> str:
        return span(value) if self.is_seconds else f"{value:,.0f}"
