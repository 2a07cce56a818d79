"""The site's local calendar, which decides the months of its bill and when its prices are published."""

from dataclasses import dataclass
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np

from flows.ingest.tables.times import TimeBase
from simcore.arrays import Floats


@dataclass(frozen=True)
class SiteCalendar:
    """Relates the site's time axis to local dates.

    Attributes:
        origin_s: Time 0 in seconds since 1970. A site without dates starts on 1 January 1970.
        time_zone: The IANA time zone. A fixed UTC offset is represented by UTC, and added to `origin_s`.
        is_dated: Whether any input has dates.
    """

    origin_s: float = 0.0
    time_zone: str = "UTC"
    is_dated: bool = False

    @classmethod
    def from_clock(cls, clock: TimeBase, origin_s: float, time_zone: str | None) -> SiteCalendar:
        """Return the calendar whose time 0 is `origin_s` on `clock`, in `time_zone` or else the clock's offset."""
        if time_zone and clock.offset_s is not None:
            return cls(origin_s, time_zone, clock.is_dated)
        return cls(origin_s + (clock.offset_s or 0), "UTC", clock.is_dated)

    def compute_step_offset_s(self, step_s: float) -> float:
        """Return the time from the last multiple of `step_s` on the local clock to time 0."""
        utc_offset = datetime.fromtimestamp(self.origin_s, ZoneInfo(self.time_zone)).utcoffset() or timedelta()
        return (self.origin_s + utc_offset.total_seconds()) % step_s

    def list_publications(self, start_s: float, end_s: float, publication: time) -> Floats:
        """Return a row for each day from before `start_s` to after `end_s`.

        From the time in column 0, which is `publication` on that day, the prices before column 1 are known.
        """
        zone = ZoneInfo(self.time_zone)
        first, last = (datetime.fromtimestamp(self.origin_s + time_s, zone).date() for time_s in (start_s, end_s))
        rows = [
            (datetime.combine(day, publication, zone), datetime.combine(day + timedelta(days=2), time(), zone))
            for day in (first + timedelta(days=offset) for offset in range(-2, (last - first).days + 2))
        ]
        return np.array([[instant.timestamp() for instant in row] for row in rows]) - self.origin_s

    def compute_known_until_s(self, times_s: Floats, publication: time) -> Floats:
        """Return the end of the prices that are published at each of `times_s`."""
        rows = self.list_publications(float(times_s.min()), float(times_s.max()), publication)
        return rows[np.searchsorted(rows[:, 0], times_s, side="right") - 1, 1]
