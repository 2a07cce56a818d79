"""Aligns the workloads on one time axis."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np

from flows.errors import SettingError
from flows.formatting import format_duration
from flows.ingest.tables.times import TimeBase
from flows.report.time_axis import TimeAxis, build_time_axis, format_time_label
from flows.site.config import PowerSettings
from flows.workloads.base import SimulationWindow
from flows.workloads.registry import load_workload_type

_MAX_GAP_S = 86400.0  # between a trace's end and the window that it extends


@dataclass(frozen=True)
class Timeline:
    """The site's time axis. Time 0 is the start of the validation window.

    Attributes:
        clock: The time base of the traces.
        origin_s: Time 0 on `clock`.
        elapsed_origin_s: The time from which the elapsed times of a cap or a tariff count.
        now_s: The latest time that the traces show, where the plan starts.
        starts_s: The time 0 of each workload, which may be negative.
        outdated: The workloads whose traces end long before the window, and do not extend it.
        zone: The time zone in which the report gives times.
    """

    clock: TimeBase
    origin_s: float
    elapsed_origin_s: float
    now_s: float
    starts_s: Mapping[str, float]
    outdated: tuple[str, ...] = ()
    zone: str | None = None

    def label_times(self, times_s: np.ndarray) -> np.ndarray:
        """Format `times_s` as the tables show them: as dates, or as seconds from time 0."""
        return self.clock.format_times(times_s + (self.origin_s if self.clock.is_dated else 0))

    def build_axis(self, start_s: float, span_s: float) -> TimeAxis:
        """Build the axis of a chart of length `span_s`, whose time 0 is `start_s`."""
        return build_time_axis(self.label_times(np.array(start_s)).item(), span_s, self.format_time(start_s), self.zone)

    def format_time(self, time_s: float) -> str:
        """Format `time_s` for a sentence."""
        if self.clock.is_dated:
            text = self.label_times(np.round(time_s)).item()
            if self.zone and self.clock.offset_s is not None:  # the clock's fixed offset ignores daylight saving time
                text = datetime.fromisoformat(text).astimezone(ZoneInfo(self.zone)).isoformat()
            return format_time_label(text)
        if time_s >= self.now_s > 0:
            delay_s = time_s - self.now_s
            return f"{format_duration(delay_s)} after the trace" if delay_s else "the trace's end"
        if time_s < 0:
            return f"{format_duration(-time_s)} before the start"
        return f"{format_duration(time_s)} from the start" if time_s else "the start"


def select_inflexible(names: Iterable[str]) -> list[str]:
    """Return those of the workloads `names` whose work cannot wait."""
    return [name for name in names if not load_workload_type(name).is_flexible]


def align_timelines(
    windows: Mapping[str, SimulationWindow], settings: PowerSettings, load: SimulationWindow | None = None
) -> Timeline:
    """Place every workload on one time axis.

    A dated trace keeps its dates. An undated demand trace ends now, and other undated work starts with the window.
    The readings of `load` define the window if they alone have dates, or if they alone have times.

    Raises:
        SettingError: If only some of the dated traces have a time zone.
    """
    inflexible = select_inflexible(windows)
    dated = {name: window for name, window in windows.items() if window.clock.is_dated}
    if load and not dated and (load.clock.is_dated or not any(window.length_s for window in windows.values())):
        return _align_with_load(windows, settings, load)
    if 0 < len(naive := [name for name, window in dated.items() if window.clock.offset_s is None]) < len(dated):
        sections = " and ".join(f"[{name}]" for name in naive)
        raise SettingError(f"only some of the traces have times with a zone. Set time_zone in {sections}, such as UTC.")
    leader = next((window for window in (dated or windows).values() if dated or window.length_s), SimulationWindow())
    now_s = max(window.origin_s + window.length_s for window in [leader, *dated.values()])
    starts_s = {name: now_s - windows[name].length_s for name in inflexible}
    starts_s |= {name: window.origin_s for name, window in dated.items()}
    if not starts_s:
        starts_s = {name: window.origin_s for name, window in windows.items() if window is leader}

    start_s, outdated = now_s, []
    for name in sorted(starts_s, key=lambda name: -starts_s[name] - windows[name].length_s):
        if starts_s[name] + windows[name].length_s < start_s - _MAX_GAP_S:
            outdated.append(name)
        else:
            start_s = min(start_s, starts_s[name])
    if settings.validate_last:
        start_s = max(start_s, now_s - settings.validate_last)
    elapsed_origin_s = max(min((starts_s[name] for name in inflexible), default=start_s) - start_s, 0.0)
    starts_s = {name: starts_s.get(name, start_s + elapsed_origin_s) - start_s for name in windows}
    return Timeline(
        leader.clock, start_s, elapsed_origin_s, now_s - start_s, starts_s, tuple(outdated), settings.time_zone
    )


def _align_with_load(
    windows: Mapping[str, SimulationWindow], settings: PowerSettings, load: SimulationWindow
) -> Timeline:
    """The window ends with `load`. If `load` has no dates, elapsed times in other files count from the same origin."""
    now_s = min(load.length_s, settings.validate_last or load.length_s)
    origin_s = load.origin_s + load.length_s - now_s
    starts_s = dict.fromkeys(windows, 0.0) | {
        name: now_s - windows[name].length_s for name in select_inflexible(windows)
    }
    elapsed_origin_s = now_s - load.length_s if load.clock.is_dated else -origin_s
    return Timeline(load.clock, origin_s, elapsed_origin_s, now_s, starts_s, zone=settings.time_zone)
