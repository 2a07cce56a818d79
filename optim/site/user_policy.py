"""The interface of a user's battery policy: what it observes at each step, and what it returns."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from numbers import Real
from random import Random
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from joulery_values.display import format_record
from optim.result import PolicyError
from optim.site.rolling_inputs import RollingSettings, SiteHistory
from optim.site.rolling_outlook import Forecaster, Outlook, reduce_steps
from optim.site.rolling_replay import SetpointRow, replay_causally
from simcore.arrays import Floats
from simcore.facility import Battery, Facility, Setpoints


@dataclass(frozen=True)
class BatteryView(Outlook):
    """What a battery policy knows at the start of a step. Nothing in it is shared with the simulator.

    An array whose name does not start with `recent_` has a value for each step of the horizon, the current one first.

    Attributes:
        time_s: The start of the step, from the start of the window. It is negative if the window starts within it.
        local_time: The same time in the site's time zone.
        step_s: The length of a step, for which the decision holds.
        battery: The capacity, power and efficiency of the battery.
        stored_j: The stored energy.
        reserve_j: The stored energy that flexible work relies on to hold the cap, including the battery's minimum.
        month_peak_w: The month's billed peak so far.
        month_end_s: The end of the billing period or, if earlier, of the window, on the clock of `time_s`.
        demand_charge_per_w: The price of the month's peak.
        has_history: Whether any load has been measured. If not, the load forecast is 0 W.
        recent_load_w: The mean load of each past step, for up to 28 days.
        recent_solar_w: The same for the available solar power.
        recent_price_per_j: The prices of the same steps, followed by those of `published_count` steps.
        load_w: The expected load.
        upper_load_w: Its 95% quantile.
        spread_w: The mean excess of the highest load in a step over the step's mean, during the past week.
        solar_w: The expected solar power.
        lower_solar_w: Its 5% quantile.
        cap_w: The lowest cap in each step.
        price_per_j: The published price, followed by its forecast.
        published_count: The number of leading steps whose price is published.
        export_price_per_j: The price of exported energy.
        carbon_kg_per_j: The expected carbon intensity.
        marginal_cost_per_j: The price plus the carbon cost.
        random: A seeded random number generator.
        state: A dictionary for the policy's own use, empty at the start of each simulation.
    """

    local_time: datetime
    battery: Battery
    stored_j: float
    reserve_j: Floats
    month_peak_w: float
    month_end_s: float
    demand_charge_per_w: float
    random: Random
    state: dict[Any, Any]

    __repr__ = format_record


@dataclass(frozen=True)
class BatteryDecision:
    """The setpoint of one step. The simulator overrides it as far as the cap and the battery's limits require.

    Attributes:
        battery_w: The battery's power, positive to charge.
        solar_limit_w: The limit on the solar generation.
        peak_target_w: The mean import of a billing window above which the battery discharges.
        cap_reserve_j: The stored energy below which the battery discharges only to hold the cap.
    """

    battery_w: float
    solar_limit_w: float = math.inf
    peak_target_w: float = math.inf
    cap_reserve_j: float = 0.0


type BatteryPolicy = Callable[[BatteryView], BatteryDecision | float]
"""Called at each step. A number is short for `BatteryDecision(battery_w=number)`."""


def run_policy(
    history: SiteHistory,
    policy: BatteryPolicy,
    forecaster: Forecaster,
    settings: RollingSettings | None = None,
    seed: int = 0,
) -> Setpoints:
    """Operate the site's battery over its window with a user's policy.

    Args:
        history: The site's true series, of which the policy sees only the past.
        policy: The policy.
        forecaster: Forecasts load, solar power, carbon intensity and unpublished prices from their past.
        settings: The step and the horizon. The default is an hourly step and 48 hours.
        seed: The seed of `BatteryView.random`.

    Returns:
        The policy's setpoints, for `simcore.facility.replay_setpoints` with the site `history.window`.

    Raises:
        PolicyError: If a decision is invalid.
    """
    random, state = Random(seed), dict[Any, Any]()

    def decide_step(outlook: Outlook, facility: Facility, month_end_s: float) -> SetpointRow:
        view = _build_view(history, outlook, facility, month_end_s, random, state)
        return _validate_decision(policy(view), facility.time_s)

    return replay_causally(history, decide_step, forecaster, settings or RollingSettings())[1]


def _build_view(
    history: SiteHistory,
    outlook: Outlook,
    facility: Facility,
    month_end_s: float,
    random: Random,
    state: dict[Any, Any],
) -> BatteryView:
    battery, tariff, step_count = history.site.battery, history.site.tariff, len(outlook.load_w)
    edges_s = outlook.time_s + outlook.step_s * np.arange(step_count + 1)
    reserve_j = reduce_steps(np.maximum, history.reserve, edges_s) if history.reserve else np.zeros(step_count)
    # Some arrays of `outlook` are slices of the true series, whose base includes the future.
    known = deepcopy(vars(outlook))
    known["time_s"] -= history.start_s
    return BatteryView(
        **known,
        local_time=datetime.fromtimestamp(tariff.start_epoch_s + outlook.time_s, ZoneInfo(tariff.time_zone)),
        battery=battery,
        stored_j=facility.stored_j,
        reserve_j=battery.min_j + reserve_j,
        month_peak_w=facility.month_peak_w,
        month_end_s=month_end_s - history.start_s,
        demand_charge_per_w=tariff.demand_charge_per_w,
        random=random,
        state=state,
    )


def _validate_decision(decision: BatteryDecision | float, time_s: float) -> SetpointRow:
    values = vars(decision if isinstance(decision, BatteryDecision) else BatteryDecision(decision))
    numbers = []
    for name, value in values.items():
        is_scalar = np.ndim(value) == 0 if isinstance(value, np.ndarray) else isinstance(value, Real)
        numbers.append(number := float(value) if is_scalar else math.nan)
        if not (math.isfinite(number) if name == "battery_w" else number >= 0):
            expected = "finite" if name == "battery_w" else "non-negative"
            raise PolicyError(f"at {time_s:,.0f} s, {name} must be one {expected} number, got {value!r:.200}")
    battery_w, solar_limit_w, peak_target_w, cap_reserve_j = numbers
    return battery_w, solar_limit_w, peak_target_w, cap_reserve_j
