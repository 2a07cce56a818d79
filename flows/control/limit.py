"""The batch limit on the wall clock, from the caps, the PUE and the other workloads of the latest plan."""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from flows.control.site import ControlledSite
from flows.control.state import ControlState
from flows.control.watched_schedule import Rows, WatchedSchedule
from flows.errors import InputError, wrap_input_errors
from flows.ingest.formats.cap import CapFormat, read_cap_schedule
from flows.ingest.formats.tariff import read_pue
from flows.ingest.tables.times import TimeBase
from flows.site.config import PowerSettings
from flows.site.tables import BATTERY_CREDIT, PLAN_FILE
from flows.workloads.exports import parse_instant_s
from simcore.arrays import Floats
from simcore.steps import StepPower, combine_powers

_MAX_RESERVE_W = 1e15  # above any cap


class Limit(NamedTuple):
    """The limit on the batch machine's IT power from now on, and the fault of each input by its key."""

    power: StepPower
    faults: dict[str, str]


class LimitSource:
    """Computes the limit, rereading each file when it changes.

    Args:
        site: The site's settings.
        state: Holds the last valid content of each file.
        log_zone: The time zone that the job log declares, for a batch cap without one.
    """

    def __init__(self, site: ControlledSite, state: ControlState, log_zone: str | None = None) -> None:
        self._site = site
        batch, power, max_age_s = site.batch, site.power, site.control.cap_max_age
        self._files: dict[str, WatchedSchedule] = {}

        def watch_file(key: str, path: Path, read_rows: partial[Rows], max_age_s: float | None = None) -> None:
            self._files[key] = WatchedSchedule(key, path, read_rows, state, max_age_s)

        if batch.cap:
            options = batch.model_copy(update={"time_zone": batch.time_zone or log_zone})
            watch_file("batch.cap", batch.cap, partial(_read_cap_rows, batch.cap, options), max_age_s)
        if power and power.cap:
            watch_file("power.cap", power.cap, partial(_read_cap_rows, power.cap, power), max_age_s)
        if power and isinstance(power.pue, Path):
            watch_file("power.pue", power.pue, partial(_read_inverse_pue_rows, power.pue, power))
        if site.control.plan and (site.other_workloads or (power and power.active_battery)):
            path = site.control.plan / PLAN_FILE
            watch_file("plan", path, partial(_read_negated_reserve_rows, path, site))
        state.schedules = {key: saved for key, saved in state.schedules.items() if key in self._files}
        self._state = state

    def read_limit(self, now_s: float) -> Limit:
        """Return the limit from `now_s`, in seconds since 1970.

        Raises:
            InputError: If a cap or PUE file is invalid, and no valid content of it is known.
        """
        faults: dict[str, str] = {}

        def read_steps(key: str, default: float) -> StepPower:
            if key not in self._files:
                return StepPower.constant(default)
            steps, fault = self._files[key].read_steps(now_s)
            faults.update({key: fault} if fault else {})
            return steps

        batch, power = self._site.batch, self._site.power
        limit = read_steps("batch.cap", math.inf if batch.cap_w is None else batch.cap_w)
        if not power or not (power.cap or power.cap_w is not None):
            return Limit(limit, faults)
        cap_w = math.inf if power.cap_w is None else power.cap_w
        cap = read_steps("power.cap", math.inf)
        inverse_pue = read_steps("power.pue", 1.0 if isinstance(power.pue, Path) else 1 / power.pue)
        negated_reserve = self._read_negated_reserve(now_s, faults)
        limit = combine_powers(
            lambda own_w, site_w, factor, other_w: np.minimum(own_w, np.minimum(site_w, cap_w) * factor + other_w).clip(
                0
            ),
            limit,
            cap,
            inverse_pue,
            negated_reserve,
        )
        return Limit(limit, faults)

    def _read_negated_reserve(self, now_s: float, faults: dict[str, str]) -> StepPower:
        """Return the battery's credit less the other workloads' power. If that power is unknown, it exceeds any cap."""
        site, other_w = self._site, self._site.control.other_w
        if "plan" in self._files:
            try:
                steps, fault = self._files["plan"].read_steps(now_s)
            except InputError as error:
                faults["plan"] = str(error)
            else:
                if not fault and len(self._state.schedules["plan"].times_s) > 1 and len(steps.times_s) == 1:
                    fault = f"the plan in {site.control.plan} has expired. Run joulery plan again."
                faults.update({"plan": fault} if fault else {})
                return steps
        if not site.other_workloads:
            return StepPower.constant(0.0)
        if other_w is None:
            sections = ", ".join(f"[{name}]" for name in site.other_workloads)
            problem = (
                f"The power of {sections} is unknown, so no job may start. Set plan or other_w in [batch.control]."
            )
            faults["plan"] = f"{faults.get('plan', '')} {problem}".lstrip()
        return StepPower.constant(-_MAX_RESERVE_W if other_w is None else -other_w)


def parse_plan_edges_s(table: pd.DataFrame) -> Floats:
    """Return each row's start and the last row's end in seconds since 1970, or NaN for a label that is no instant."""
    return np.array([parse_instant_s(label) for label in (*table["start"], table["end"].iloc[-1])], float)


def check_wall_clock(clock: TimeBase, path: Path) -> None:
    """Raise `InputError` unless the times of the file `path` are instants on the wall clock."""
    if not clock.is_dated:
        problem = "its times are elapsed seconds, and the controller runs on the wall clock."
        raise InputError(f"{problem} Give dates, such as 2027-01-31T17:00:00Z, or seconds since 1970.", file=path)
    if clock.offset_s is None:
        raise InputError("its times have no zone. Set time_zone, such as Europe/Berlin or UTC.", file=path)


def _read_cap_rows(path: Path, options: CapFormat) -> Rows:
    schedule = read_cap_schedule(path, options)
    check_wall_clock(schedule.clock, path)
    return schedule.times_s, schedule.values


def _read_inverse_pue_rows(path: Path, options: PowerSettings) -> Rows:
    """The maximum PUE applies from one median step after the last row, and throughout if the file has no dates."""
    pue = read_pue(path, options)
    if len(pue.times_s) == 1 or not pue.clock.is_dated:
        return np.zeros(1), np.array([1 / pue.values.max()])
    check_wall_clock(pue.clock, path)
    end_s = pue.times_s[-1] + np.median(np.diff(pue.times_s))
    return np.r_[pue.times_s, end_s], 1 / np.r_[pue.values, pue.values.max()]


def _read_negated_reserve_rows(path: Path, site: ControlledSite) -> Rows:
    """Outside the plan's horizon, the reserve is its maximum or `other_w`, whichever is higher, with no credit."""
    with wrap_input_errors(path, OSError, ValueError, KeyError, problem="this is not a plan of the site"):
        table = pd.read_csv(path)
        reserve_w = table[[f"{name}_w" for name in site.other_workloads]].to_numpy(float).sum(axis=1)
        if not (reserve_w >= 0).all():
            raise ValueError("a workload's power is missing or negative")
        reserve_w = reserve_w.clip(max=_MAX_RESERVE_W)
        outside_w = max(reserve_w.max(), site.control.other_w or 0.0) if site.other_workloads else 0.0
        if site.power and (battery := site.power.active_battery) and (column := f"{BATTERY_CREDIT}_w") in table:
            reserve_w = reserve_w - np.nan_to_num(table[column].to_numpy(float)).clip(0, battery.power_w)
        edges_s = parse_plan_edges_s(table)
        if np.isnan(edges_s).any():  # the plan is not on the wall clock
            return np.zeros(1), np.array([-outside_w])
        times_s, first_rows = np.unique(np.r_[0.0, edges_s], return_index=True)
        return times_s, -np.maximum.reduceat(np.r_[outside_w, reserve_w, outside_w], first_rows)
