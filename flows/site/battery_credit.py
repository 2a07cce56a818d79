"""Computes the power that the battery is guaranteed to deliver through each dip, which flexible work may then use.

A dip is an interval in which the site would exceed its cap with every load at its upper bound. The battery is assumed
to recharge only from the power that the cap leaves at that bound. With a demand charge no recharge is guaranteed,
because it could raise the billed peak.
"""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flows.sections import SectionResult
from flows.site.facility import build_battery
from flows.site.inputs import BatteryCredit, PowerInputs
from flows.site.load_bounds import bound_load, bound_solar
from flows.site.timeline import select_inflexible
from flows.site.workload_power import build_idle_power, extend_power
from flows.workloads.base import BudgetPair, LoadForecast, WorkloadResult
from simcore.arrays import Floats
from simcore.facility import Battery
from simcore.steps import StepPower, merge_equal_steps, merge_step_times

_USABLE_FRACTION = 1 - 1e-9  # of the stored energy, so that rounding errors cannot empty the battery early
_BISECTION_COUNT = 50


class _DipPlan(NamedTuple):
    """The credit in watts and the reserve in joules, and the guaranteed energy above the minimum at `edges_s`."""

    credit: StepPower
    reserve: StepPower
    edges_s: Floats
    stored_j: Floats


def compute_battery_credit(
    inputs: PowerInputs, forecasts: Mapping[str, LoadForecast], results: Mapping[str, SectionResult]
) -> BatteryCredit | None:
    """Return the credit, or None if it is zero or the maximum power of a flexible workload is unknown.

    Args:
        inputs: The cap, the battery and the time axis.
        forecasts: The forecast of every workload.
        results: The results of the inflexible workloads.
    """
    keys, now_s, inflexible = inputs.settings.active_battery, inputs.timeline.now_s, select_inflexible(inputs.windows)
    if not keys or np.isinf(inputs.cap.watts).all():
        return None
    minimum = maximum = BudgetPair(StepPower.constant(0), StepPower.constant(0))
    for name, window in inputs.windows.items():
        if name in inflexible and isinstance(result := results.get(name), WorkloadResult):
            low = high = extend_power(name, result, inputs).reserve
        elif load := forecasts[name].flexible_load:
            low = build_idle_power(window.floor_w, forecasts[name].committed_power).reserve
            high = low.map_watts(partial(np.maximum, load.upper.validation.watts.max()))
        else:
            return None
        minimum, maximum = minimum.map_watts(np.add, low), maximum.map_watts(np.add, high)
    low_slack, high_slack = (_compute_slack(inputs, it_power) for it_power in (minimum, maximum))
    battery, step_s = build_battery(inputs.settings), inputs.settings.replan_every
    stored_j, end_s = battery.initial_j - battery.min_j, now_s + inputs.horizon_s
    plan_dips = partial(_plan_dips, battery, step_s, 0.0 if inputs.settings.demand_charge else battery.power_w)
    validation = plan_dips(stored_j, low_slack.validation, high_slack.validation, end_s)
    if keys.current_charge is None:
        stored_j = float(np.interp(now_s, validation.edges_s, validation.stored_j))
    else:
        stored_j = max(keys.current_charge * battery.capacity_j - battery.min_j, 0.0)
    horizon = plan_dips(stored_j, low_slack.horizon, high_slack.horizon, inputs.horizon_s)
    if not (validation.credit.watts.any() or horizon.credit.watts.any()):
        return None
    return BatteryCredit(BudgetPair(validation.credit, horizon.credit), BudgetPair(validation.reserve, horizon.reserve))


def _compute_slack(inputs: PowerInputs, it_power: BudgetPair) -> BudgetPair:
    """Return the cap less the meter's power, with the workloads at `it_power` and the load at its bound."""
    cap, pue = (BudgetPair(power, power.shift_origin(inputs.timeline.now_s)) for power in (inputs.cap, inputs.pue))

    def compute_slack_w(cap_w: Floats, pue: Floats, it_w: Floats, load_w: Floats, solar_w: Floats) -> Floats:
        return cap_w - pue * it_w - (1 + inputs.settings.margin) * load_w + solar_w

    return cap.map_watts(compute_slack_w, pue, it_power, bound_load(inputs), bound_solar(inputs))


def _plan_dips(
    battery: Battery,
    step_s: float,
    max_charge_w: float,
    initial_j: float,
    low_slack: StepPower,
    high_slack: StepPower,
    end_s: float,
) -> _DipPlan:
    """Give each dip that ends before `end_s`, in order, the highest constant extra power that the battery can sustain.

    The slack is `low_slack` with flexible work stopped, and `high_slack` with it at its maximum. A negative
    `low_slack`, also in a later dip, takes precedence. `initial_j` is the initial energy above the minimum, and
    `max_charge_w` limits the guaranteed recharge.
    """
    times_s = np.union1d(merge_step_times([low_slack, high_slack]), np.arange(0, end_s, step_s))
    times_s = times_s[times_s < end_s]
    edges_s, efficiency = np.r_[times_s, end_s], battery.one_way_efficiency
    lengths_s, capacity_j = np.diff(edges_s), battery.capacity_j - battery.min_j
    low_w, high_w = low_slack.sample_watts(times_s), high_slack.sample_watts(times_s)
    required_w = (-low_w).clip(0, battery.power_w)
    max_extra_w = (-high_w).clip(0, battery.power_w) - required_w
    changes_j = (high_w.clip(0, max_charge_w) * efficiency - required_w / efficiency) * lengths_s
    required_j = _compute_reserves_j(changes_j, capacity_j)

    credit_w, stored_j = np.zeros(len(times_s)), np.full(len(edges_s), initial_j)
    is_dip = high_w < 0
    bounds = np.r_[0, np.flatnonzero(np.diff(is_dip)) + 1, len(times_s)].tolist()
    for start, stop in pairwise(bounds):
        steps = slice(start, stop)
        spare_j = stored_j[start] + changes_j[steps].sum() - required_j[stop]
        if is_dip[start] and stop < len(times_s) and spare_j > 0:
            extra_w = _spread_energy_w(spare_j * efficiency * _USABLE_FRACTION, max_extra_w[steps], lengths_s[steps])
            credit_w[steps] = np.where(extra_w > 0, required_w[steps] + extra_w, 0.0)
            changes_j[steps] -= extra_w * lengths_s[steps] / efficiency
        stored_j[start + 1 : stop + 1] = (stored_j[start] + changes_j[steps].cumsum()).clip(0, capacity_j)

    credited_count = np.flatnonzero(np.r_[True, credit_w > 0])[-1]
    reserves_j = _compute_reserves_j(np.where(np.arange(len(times_s)) < credited_count, changes_j, 0.0), capacity_j)
    reserve = merge_equal_steps(edges_s, np.maximum(reserves_j, np.r_[reserves_j[1:], 0.0]))
    return _DipPlan(merge_equal_steps(edges_s, np.r_[credit_w, 0.0]), reserve, edges_s, stored_j)


def _compute_reserves_j(changes_j: Floats, capacity_j: float) -> Floats:
    """Return the least energy at each edge from which `changes_j` never make it negative, at most `capacity_j`."""
    reserves_j = [0.0]
    for change_j in reversed(changes_j.tolist()):
        reserves_j.append(min(max(reserves_j[-1] - change_j, 0.0), capacity_j))
    return np.array(reserves_j[::-1])


def _spread_energy_w(energy_j: float, max_w: Floats, lengths_s: Floats) -> Floats:
    """Return `max_w`, clipped to the highest level at which its energy is at most `energy_j`."""
    if max_w @ lengths_s <= energy_j:
        return max_w
    low_w, high_w = 0.0, float(max_w.max())
    for _ in range(_BISECTION_COUNT):
        level_w = (low_w + high_w) / 2
        low_w, high_w = (level_w, high_w) if np.minimum(max_w, level_w) @ lengths_s <= energy_j else (low_w, level_w)
    return np.minimum(max_w, low_w)
