"""The cost signal on the wall clock, from the site's tariff files and the soft limit of its latest plan."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from flows.control.limit import check_wall_clock, parse_plan_edges_s
from flows.control.site import ControlledSite
from flows.errors import InputError, wrap_input_errors
from flows.ingest.formats.schedule import Schedule
from flows.ingest.formats.tariff import read_carbon, read_price
from flows.ingest.tables.times import TimeBase
from flows.site.config import PowerSettings
from flows.site.cost_signals import STEP_S, add_soft_limit, forecast_cost_signal
from flows.site.facility import convert_rate
from flows.site.site_calendar import SiteCalendar
from flows.site.tables import SOFT_LIMITS_FILE
from flows.workloads.exports import format_instant
from joulery_values.units import DAY_S
from optim.cost_signal import CostSignal, forecast_costs
from simcore.arrays import Floats

_MAX_AGE_S = 7 * DAY_S  # of a tariff file's last row


class CostSource:
    """Builds the present row of the cost signal, rereading each file when it changes.

    Args:
        site: The site's settings.
    """

    def __init__(self, site: ControlledSite) -> None:
        self._site = site
        self._schedules: dict[str, tuple[tuple[int, ...], Schedule]] = {}

    def read_signal(self, now_s: float) -> CostSignal:
        """Return the signal at `now_s`, in seconds since 1970. Its soft limit includes the idle and base power.

        Raises:
            InputError: If the site has no cost that varies, a tariff file is invalid or outdated, or the site has a
                `demand_charge` and no plan that covers `now_s`. Deferral by price alone could raise the billed peak.
        """
        power = self._site.power
        tariffs = self._read_tariffs(power, now_s) if power else {}
        if not (power and (tariffs or power.demand_charge)):
            raise InputError(
                "max_delay needs a price file in [power], a carbon file and carbon_price, or a demand_charge."
            )
        calendar = SiteCalendar(time_zone=power.time_zone or "UTC", is_dated=True)
        issued_s = np.array([now_s - now_s % STEP_S])
        signal = forecast_cost_signal(power, calendar, tariffs, issued_s, self._site.batch.max_delay)
        return add_soft_limit(signal, self._read_soft_limit_w(signal, now_s), power) if power.demand_charge else signal

    def _read_tariffs(self, power: PowerSettings, now_s: float) -> dict[str, Schedule]:
        tariffs = {}
        for key, path, read_tariff in (
            ("price", power.price, read_price),
            ("carbon", power.carbon if power.carbon_price else None, read_carbon),
        ):
            if isinstance(path, Path):
                tariffs[key] = self._read_schedule(key, path, partial(read_tariff, path, power))
                check_wall_clock(tariffs[key].clock, path)
                if tariffs[key].times_s[-1] < now_s - _MAX_AGE_S:
                    raise InputError("its last row is more than 7 days old. Update it.", file=path)
        return tariffs

    def _read_soft_limit_w(self, signal: CostSignal, now_s: float) -> Floats:
        """Steps after the plan's end repeat its last day. With no limit there, jobs would be deferred into them."""
        if not self._site.control.plan:
            raise InputError("max_delay with a demand_charge needs a plan's soft limit. Set plan in [batch.control].")
        path = self._site.control.plan / SOFT_LIMITS_FILE
        schedule = self._read_schedule("plan", path, partial(_read_soft_limit_schedule, path))
        start_s, end_s = schedule.times_s[[0, -1]]
        if not start_s <= now_s < end_s:
            period = f"{format_instant(start_s)} to {format_instant(end_s)}"
            raise InputError(f"it covers {period}, and not the current time. Run joulery plan again.", file=path)
        limit, known_until_s = convert_rate(schedule, start_s), np.array([end_s - start_s])
        return forecast_costs(limit, signal.issued_s - start_s, known_until_s, signal.step_s, signal.cost.shape[1])

    def _read_schedule(self, key: str, path: Path, read_file: Callable[[], Schedule]) -> Schedule:
        with wrap_input_errors(path, OSError):
            status = path.stat()
        signature = status.st_ino, status.st_size, status.st_mtime_ns
        if key not in self._schedules or self._schedules[key][0] != signature:
            self._schedules[key] = signature, read_file()
        return self._schedules[key][1]


def _read_soft_limit_schedule(path: Path) -> Schedule:
    """Read the soft limit of `[batch]`. An additional last row marks the plan's end."""
    with wrap_input_errors(path, OSError, ValueError, KeyError, problem="this is not a plan of the site"):
        table = pd.read_csv(path)
        table = table[table["workload"] == "batch"]
        limit_w = table["soft_limit_w"].to_numpy(float)
        if not (len(limit_w) and np.isfinite(limit_w).all()):
            raise ValueError("soft_limit_w of the workload batch is missing or not finite")
        edges_s = parse_plan_edges_s(table)
        if not (np.diff(edges_s) > 0).all():
            raise ValueError("start and end must be increasing dates with a time zone")
        return Schedule(path, edges_s, np.r_[limit_w, limit_w[-1]], TimeBase(), [])
