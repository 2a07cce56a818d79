"""Reads the cap, the PUE, the tariffs, the load and the solar power, and converts them to the site's time axis."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flows.errors import InputError
from flows.ingest.formats.cap import read_cap_schedule
from flows.ingest.formats.schedule import Schedule
from flows.ingest.formats.tariff import read_carbon, read_price, read_pue
from flows.ingest.tables.times import TimeBase
from flows.plugins import load_plugins
from flows.site.config import PowerSettings
from flows.site.metered_power import MeteredPower, build_metered_power, read_load, read_solar
from flows.site.site_calendar import SiteCalendar
from flows.site.timeline import Timeline, align_timelines
from flows.workloads.base import BudgetPair, SimulationWindow
from simcore.facility.tariff import MAX_WINDOWS
from simcore.steps import StepPower, combine_powers, merge_equal_steps

MAX_REPLANS = 250_000  # of the battery in the validation window; each takes about 10 ms
_READERS: dict[str, Callable[[Path, PowerSettings], Schedule]] = {
    "load": read_load,
    "cap": read_cap_schedule,
    "price": read_price,
    "carbon": read_carbon,
    "pue": read_pue,
    "solar": read_solar,
}
_MIN_TARIFF_STEP_S = 3600.0  # for which a tariff's last row holds at least
_MIN_CAP_VALIDITY_S = 86400.0  # and a cap's last row


class BatteryCredit(NamedTuple):
    """What the battery adds to the cap for flexible work.

    Attributes:
        power: The discharge that it guarantees, at the meter.
        reserve: The energy above its minimum that this requires. Its `watts` are joules.
    """

    power: BudgetPair
    reserve: BudgetPair


@dataclass(frozen=True)
class PowerInputs:
    """Everything that `[power]` names, on the site's time axis.

    Attributes:
        settings: The keys of `[power]`.
        windows: The simulation window of each workload, in allocation order.
        timeline: The site's time axis.
        cap: The cap at the meter.
        pue: The ratio of metered power to IT power. Its `watts` are dimensionless.
        price: Per kWh.
        carbon: Grams of CO2 per kWh.
        tariff_ends_s: Until when each tariff file with several rows applies, by key.
        warnings: What the readers found doubtful.
        calendar: The local dates of the time axis.
        load: The power of everything that is no workload, at the meter.
        solar: The available solar power.
        rate_histories: The price and carbon files with their rows before time 0, by key.
        modified_s: When the newest file of `[power]` was written, in seconds since 1970.
        battery_credit: Set once the inflexible workloads have their reserves, if the battery guarantees any power.
        user_policies: The user's battery policies, by name.
    """

    settings: PowerSettings
    windows: Mapping[str, SimulationWindow]
    timeline: Timeline
    cap: StepPower
    pue: StepPower
    price: Schedule | None
    carbon: Schedule | None
    tariff_ends_s: Mapping[str, float]
    warnings: list[str]
    calendar: SiteCalendar
    load: MeteredPower | None
    solar: MeteredPower | None
    rate_histories: Mapping[str, Schedule]
    modified_s: float = math.inf
    battery_credit: BatteryCredit | None = None
    user_policies: Mapping[str, Callable[..., Any]] = field(default_factory=dict)

    @property
    def horizon_s(self) -> float:
        """The length of the plan from now: `plan_for`, or as long as work that starts now can run."""
        return _compute_horizon_s(self.settings, self.windows)

    @cached_property
    def it_cap(self) -> StepPower:
        """The IT power at which the meter reaches the cap."""
        return combine_powers(np.divide, self.cap, self.pue)

    def get_rate_history(self, key: str) -> Schedule | None:
        """Return `price` or `carbon`, by `key`, with the rows before time 0."""
        return self.rate_histories.get(key) or getattr(self, key)

    def check_tariffs(self, end_s: float) -> None:
        """Raise `InputError` if a tariff file ends before the time `end_s`."""
        for key, tariff_end_s in self.tariff_ends_s.items():
            if tariff_end_s < end_s:
                raise InputError(
                    f"it ends at {self.timeline.format_time(tariff_end_s)}, and the validation window at "
                    f"{self.timeline.format_time(end_s)}. Add rows up to then, or give {key} as one number.",
                    file=getattr(self.settings, key),
                )


def read_power_inputs(settings: PowerSettings, windows: Mapping[str, SimulationWindow]) -> PowerInputs:
    """Read the files of `[power]`, and align them with the `windows` of the workloads.

    Raises:
        InputError: If a file is invalid, does not cover the validation window, or lacks a needed time zone.
    """
    schedules = {
        key: read_schedule(source, settings)
        for key, read_schedule in _READERS.items()
        if isinstance(source := getattr(settings, key), Path)
    }
    load_window = _get_window(schedules["load"]) if "load" in schedules else None
    timeline = align_timelines(windows, settings, load_window)
    _check_step_counts(settings, timeline.now_s, _compute_horizon_s(settings, windows))
    dated_schedules = (schedule for schedule in schedules.values() if schedule.clock.is_dated)
    anchor = None if timeline.clock.is_dated else next(dated_schedules, None)
    schedules = {key: _align_schedule(schedule, timeline, anchor) for key, schedule in schedules.items()}
    warnings = [note for schedule in schedules.values() for note in schedule.notes]
    metered: dict[str, MeteredPower] = {}
    for key in ("load", "solar"):
        if key in schedules:
            metered[key], coverage_warnings = build_metered_power(schedules.pop(key), timeline, key == "solar")
            warnings += coverage_warnings
    for schedule in schedules.values():
        _check_start(schedule, timeline)
    rate_histories: dict[str, Schedule] = {key: schedules[key] for key in ("price", "carbon") if key in schedules}
    if "cap" in schedules:
        _check_cap_is_current(schedules["cap"], timeline)
    tariff_ends_s = {
        key: compute_tariff_end_s(schedule)
        for key, schedule in schedules.items()
        if key in ("price", "carbon") and len(schedule.times_s) > 1
    }
    if "pue" in schedules:
        schedules["pue"], pue_warnings = _extend_pue(schedules["pue"], timeline, _compute_horizon_s(settings, windows))
        warnings += pue_warnings
    schedules = {key: _clip_schedule(schedule) for key, schedule in schedules.items()}
    if anchor:
        start = anchor.clock.format_times(anchor.times_s[0]).item()
        warnings.append(f"The traces have no dates, so the validation starts with {anchor.path.name}, at {start}.")
    cap = schedules.get("cap") or build_constant_schedule(math.inf)
    cap_w = cap.values.clip(max=math.inf if settings.cap_w is None else settings.cap_w)
    price, carbon, pue = (
        build_constant_schedule(rate) if isinstance(rate := getattr(settings, key), float) else schedules.get(key)
        for key in ("price", "carbon", "pue")
    )
    assert pue
    cap_power, pue_steps = StepPower(cap.times_s, cap_w), merge_equal_steps(pue.times_s, pue.values)
    origin_s = timeline.origin_s if timeline.clock.is_dated else -timeline.elapsed_origin_s
    clock, origin_s = (anchor.clock, anchor.times_s[0]) if anchor else (timeline.clock, origin_s)
    inputs = PowerInputs(
        settings,
        windows,
        timeline,
        cap_power,
        pue_steps,
        price,
        carbon,
        tariff_ends_s,
        warnings,
        calendar=SiteCalendar.from_clock(clock, float(origin_s), settings.time_zone),
        load=metered.get("load"),
        solar=metered.get("solar"),
        rate_histories=rate_histories,
        user_policies=load_plugins(settings.user_policies),
    )
    inputs.check_tariffs(timeline.now_s)
    return inputs


def compute_tariff_end_s(tariff: Schedule) -> float:
    """Return the time until which the last row of `tariff` applies. A single row applies indefinitely."""
    if len(tariff.times_s) == 1:
        return math.inf
    return float(tariff.times_s[-1] + max(np.diff(tariff.times_s).max(), _MIN_TARIFF_STEP_S))


def _compute_horizon_s(settings: PowerSettings, windows: Mapping[str, SimulationWindow]) -> float:
    return max([settings.plan_for, *(window.max_duration_s for window in windows.values())])


def _check_step_counts(settings: PowerSettings, validation_s: float, horizon_s: float) -> None:
    if (window_count := (validation_s + horizon_s) / settings.billing_window_s) > MAX_WINDOWS:
        raise InputError(
            f"the run would have {window_count:,.0f} billing intervals; the limit is {MAX_WINDOWS:,}. In [power], "
            "raise cap_window or lower validate_last."
        )
    if settings.active_battery and (replan_count := validation_s / settings.replan_every) > MAX_REPLANS:
        raise InputError(
            f"the battery would be replanned {replan_count:,.0f} times; the limit is {MAX_REPLANS:,}. In [power], "
            "raise replan_every or lower validate_last."
        )


def _get_window(load: Schedule) -> SimulationWindow:
    return SimulationWindow(load.clock, float(load.times_s[0]), float(load.times_s[-1] - load.times_s[0]))


def _extend_pue(pue: Schedule, timeline: Timeline, horizon_s: float) -> tuple[Schedule, list[str]]:
    """Append the maximum of `pue` one median step after its last row, and warn if that precedes the horizon's end."""
    if len(pue.times_s) == 1:
        return pue, []
    end_s, max_pue = pue.times_s[-1] + float(np.median(np.diff(pue.times_s))), pue.values.max()
    if end_s <= 0:
        raise InputError(
            f"it ends at {timeline.format_time(end_s)}, before the validation window, which starts at "
            f"{timeline.format_time(0)}. Add rows for the window, or give pue as one number.",
            file=pue.path,
        )
    warning = (
        f"{pue.path.name} ends at {timeline.format_time(end_s)}. From then on, the PUE is its maximum, {max_pue:g}."
    )
    extended = pue._replace(times_s=np.r_[pue.times_s, end_s], values=np.r_[pue.values, max_pue])
    return extended, [warning] if end_s < timeline.now_s + horizon_s else []


def _align_schedule(schedule: Schedule, timeline: Timeline, anchor: Schedule | None) -> Schedule:
    """Convert all rows to the site's time. If the traces have no dates, time 0 is the start of `anchor`."""
    if not schedule.clock.is_dated:
        return schedule._replace(times_s=schedule.times_s + timeline.elapsed_origin_s)
    schedule.check_zone(*((anchor.clock, anchor.path.name) if anchor else (timeline.clock, "the site's traces")))
    return schedule._replace(times_s=schedule.times_s - (anchor.times_s[0] if anchor else timeline.origin_s))


def _check_start(schedule: Schedule, timeline: Timeline) -> None:
    """An undated file's first row also holds in a job log before `elapsed_origin_s`."""
    times_s = schedule.times_s
    if times_s[0] > (0 if schedule.clock.is_dated else max(timeline.elapsed_origin_s, 0)):
        raise InputError(
            f"it starts at {timeline.format_time(times_s[0])}, after the validation window, which starts at "
            f"{timeline.format_time(0)}. Add a row for that time, or shorten the window with validate_last in [power].",
            file=schedule.path,
        )


def _check_cap_is_current(cap: Schedule, timeline: Timeline) -> None:
    """A cap's last row holds until further notice, but one long before the work is for other dates."""
    if len(cap.times_s) > 1 and -cap.times_s[-1] > max(np.ptp(cap.times_s), _MIN_CAP_VALIDITY_S):
        raise InputError(
            f"its last row is at {timeline.format_time(cap.times_s[-1])}, long before the validation window, which "
            f"starts at {timeline.format_time(0)}. Add the cap of that time, or give a constant cap as cap_w.",
            file=cap.path,
        )


def _clip_schedule(schedule: Schedule) -> Schedule:
    """Keep the row that applies at time 0, and those after it."""
    first = max(int(np.searchsorted(schedule.times_s, 0, side="right")) - 1, 0)
    return schedule._replace(times_s=np.r_[0, schedule.times_s[first + 1 :]], values=schedule.values[first:])


def build_constant_schedule(value: float) -> Schedule:
    """Return a schedule with `value` as its only row."""
    return Schedule(Path(), np.zeros(1), np.array([value]), TimeBase(), [])
