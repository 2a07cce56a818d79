"""Replays setpoints against a site's true load and solar generation."""

import math

import numpy as np

from joulery_values.arguments import convert_arguments
from simcore.arrays import Floats
from simcore.facility.site import Replay, Setpoints, Site
from simcore.steps import merge_step_times


class Facility:
    """A replay of `site` that advances one setpoint at a time. It never uses a value from after the current time."""

    def __init__(self, site: Site) -> None:
        # Every command imports this package, and most need no Numba.
        from simcore.facility.engine import OUTPUT_COLUMN_COUNT, FacilityState, advance_facility
        from simcore.jit import allocate_record, bind_signature

        self.site = site
        self._segments = _build_segments(site)
        self._rows = np.empty((len(self._segments) + 1024, OUTPUT_COLUMN_COUNT))
        self._states = allocate_record(FacilityState)
        self._state = self._states[0]
        for name in ("capacity_j", "min_j", "power_w", "one_way_efficiency"):
            self._state[name] = getattr(site.battery, name)
        self._state["export_limit_w"] = site.export_limit_w
        self._state["stored_j"] = site.battery.initial_j
        self._advance = bind_signature(advance_facility, self._states, self._segments, self._rows, *[0.0] * 5)
        self._peak_month_start_s = site.tariff.find_peak_month_start_s()
        self.advance(0.0)  # applies peak_so_far_w if it belongs to the first month

    @property
    def time_s(self) -> float:
        """The time up to which the site has been replayed."""
        return float(self._state["time_s"])

    @property
    def stored_j(self) -> float:
        """The energy in the battery."""
        return float(self._state["stored_j"])

    @property
    def month_peak_w(self) -> float:
        """The highest mean import of a completed billing window in the current month."""
        return float(self._state["month_peak_w"])

    @convert_arguments
    def advance(
        self,
        until_s: float,
        battery_w: float = 0.0,
        solar_limit_w: float = math.inf,
        peak_target_w: float = math.inf,
        cap_reserve_j: float = 0.0,
    ) -> None:
        """Apply one setpoint until `until_s`, or until the site's end if that is earlier.

        A fast rule overrides the setpoint to hold the cap and the peak target: it raises the solar limit, then reduces
        the charging, then discharges. Generation that cannot be exported charges the battery, or else is curtailed.

        Args:
            until_s: The end of the interval.
            battery_w: The battery's power, positive to charge.
            solar_limit_w: The limit on the generation.
            peak_target_w: The limit on each billing window's mean import. A higher `month_peak_w` replaces it.
            cap_reserve_j: The stored energy below which the battery discharges only to hold the cap.

        Raises:
            ValueError: If `until_s` is before `time_s`, a value is NaN, or `solar_limit_w` is negative.
        """
        if not until_s >= self.time_s:
            raise ValueError(f"until_s is {until_s:g}, before the current time of {self.time_s:g} s")
        setpoint = float(battery_w), float(solar_limit_w), float(peak_target_w), float(cap_reserve_j)
        if any(map(math.isnan, setpoint)) or solar_limit_w < 0:
            raise ValueError(f"a setpoint must have no NaN and a non-negative solar_limit_w; got {setpoint}")
        until_s = float(min(until_s, self.site.end_s))
        if until_s >= self._peak_month_start_s:
            self._apply_setpoint(self._peak_month_start_s, setpoint)
            self._state["month_peak_w"], self._peak_month_start_s = self.site.tariff.peak_so_far_w, math.inf
        self._apply_setpoint(until_s, setpoint)

    def _apply_setpoint(self, until_s: float, setpoint: tuple[float, ...]) -> None:
        while not self._advance(self._states, self._segments, self._rows, until_s, *setpoint):
            self._rows = np.concatenate([self._rows, np.empty_like(self._rows)])

    def build_replay(self) -> Replay:
        """Return the power flows from time 0 to `time_s`."""
        ends_s, load_w, solar_w, curtailed_w, battery_w, grid_w, stored_j = self._rows[
            : self._state["row_count"]
        ].T.copy()
        stored_j = np.r_[self.site.battery.initial_j, stored_j]
        return Replay(np.r_[0.0, ends_s], load_w, solar_w, curtailed_w, battery_w, grid_w, stored_j)


def replay_setpoints(site: Site, setpoints: Setpoints | None = None) -> Replay:
    """Replay `site` to its end. Without `setpoints`, only the fast rule operates the battery."""
    setpoints, facility = setpoints or Setpoints([0.0], 0.0), Facility(site)
    ends_s = np.minimum(np.r_[setpoints.times_s[1:], site.end_s], site.end_s)
    columns = setpoints.battery_w, setpoints.solar_limit_w, setpoints.peak_target_w, setpoints.cap_reserve_j
    for row in np.column_stack([ends_s, *columns]).tolist():
        facility.advance(*row)
    return facility.build_replay()


def _build_segments(site: Site) -> Floats:
    """Return the intervals of constant input, in the columns that the engine defines."""
    powers, edges_s = (site.load, site.solar, site.cap), site.tariff.list_window_edges(site.end_s)
    starts_s = np.union1d(merge_step_times(powers), edges_s)
    starts_s = starts_s[starts_s < site.end_s]
    window_index = np.searchsorted(edges_s, starts_s, side="right")
    ends_month = np.isin(edges_s, site.tariff.list_months(site.end_s)[1])
    return np.column_stack(
        [
            np.r_[starts_s[1:], site.end_s],
            *(np.maximum(power.sample_watts(starts_s), 0.0) for power in powers),
            edges_s[window_index - 1],
            edges_s[window_index],
            ends_month[window_index],
        ]
    )
