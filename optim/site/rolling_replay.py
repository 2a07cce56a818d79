"""The loop of causal operation, which the built-in controller and users' policies share."""

import math
from collections.abc import Callable

import numpy as np

from optim.site.rolling_inputs import RollingSettings, SiteHistory
from optim.site.rolling_outlook import Forecaster, Outlook, OutlookSource
from simcore.facility import Facility, Setpoints

type SetpointRow = tuple[float, float, float, float]
"""The battery_w, solar_limit_w, peak_target_w and cap_reserve_j of one step."""


def replay_causally(
    history: SiteHistory,
    decide_step: Callable[[Outlook, Facility, float], SetpointRow],
    forecaster: Forecaster,
    settings: RollingSettings,
) -> tuple[Facility, Setpoints]:
    """Decide at every step of the window, and return the facility at its end and the applied setpoints.

    Args:
        history: The site's true series.
        decide_step: Maps the outlook, the facility and the end of the billing period, on the clock of `history`, to
            the step's setpoint. It is not called if the site has no battery.
        forecaster: Forecasts each series from its past.
        settings: The step and the horizon.
    """
    site = history.window
    facility = Facility(site)
    if not site.battery.capacity_j:
        facility.advance(site.end_s)
        return facility, Setpoints([0.0], 0.0)
    source = OutlookSource(history, forecaster, settings, history.start_s - history.step_offset_s)
    step_count = math.ceil((site.end_s + history.step_offset_s) / settings.step_s)
    edges_s = (settings.step_s * np.arange(step_count + 1) - history.step_offset_s).clip(0)
    times_s = edges_s[:-1]
    # The bill ends with the window, so its last billing period does too.
    month_ends_s = np.r_[site.tariff.list_months(site.end_s)[1][1:], site.end_s]
    step_month_ends_s = history.start_s + month_ends_s[np.searchsorted(month_ends_s, times_s, side="right")]
    rows = np.empty((len(times_s), 4))
    for index, month_end_s in enumerate(step_month_ends_s.tolist()):
        rows[index] = decide_step(source.build_outlook(index), facility, month_end_s)
        facility.advance(edges_s[index + 1], *rows[index].tolist())
    return facility, Setpoints(times_s, *rows.T)
