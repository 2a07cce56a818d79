"""Runs the site optimizer over all workloads' forecasts, to find the power above which one raises the billed peak."""

from collections.abc import Mapping

import numpy as np

from flows.sections import SectionResult
from flows.site.facility import build_tariff
from flows.site.inputs import PowerInputs
from flows.site.workload_power import extend_power
from flows.workloads.base import LoadForecast, WorkloadResult
from forecast.day_ahead import MAX_HISTORY_DAYS, forecast_day_ahead
from joulery_values.units import DAY_S, J_PER_KWH
from optim.cost_signal import CostSignal
from simcore.arrays import Floats
from simcore.steps import StepPower, combine_powers

_ROWS_PER_SOLVE = 6


def compute_soft_limits(
    name: str,
    signal: CostSignal,
    inputs: PowerInputs,
    forecasts: Mapping[str, LoadForecast],
    results: Mapping[str, SectionResult],
) -> Floats:
    """Return `CostSignal.soft_limit_w` of the workload `name`: its optimal budget, plus the slack under the peak.

    Args:
        name: A workload with a `flexible_load`.
        signal: Its marginal costs, on the site's time axis.
        inputs: The cap, the tariffs and the time axis.
        forecasts: The forecast of every workload. Flexible ones are planned at their upper forecast.
        results: The results so far. Only the past power of the inflexible workloads is used.
    """
    from optim.site import FlexibleLoad, Planner, Problem  # a site without a demand charge imports no solver

    step_s, issued_s, column_count = signal.step_s, signal.issued_s, signal.cost.shape[1]
    step_count, history_count = column_count + _ROWS_PER_SOLVE, round(MAX_HISTORY_DAYS * DAY_S / step_s)
    edges_s = issued_s[0] + step_s * np.arange(-history_count, len(issued_s) + step_count + 1)
    loads = {key: forecast.flexible_load for key, forecast in forecasts.items() if forecast.flexible_load}
    net_w, first_known = _measure_net_load(inputs, results, set(loads), edges_s)
    pue, cap_w = inputs.pue.sample_watts(edges_s[:-1]), inputs.cap.sample_watts(edges_s[:-1])
    minimum_w, upper_w = (
        [
            _compute_means(getattr(load, part).validation, edges_s - inputs.timeline.starts_s[key])
            for key, load in loads.items()
        ]
        for part in ("minimum", "upper")
    )
    tariff, planner, index = build_tariff(inputs), Planner(), [*loads].index(name)
    month_starts_s = tariff.list_months(edges_s[-1])[1][1:]
    months = np.searchsorted(month_starts_s, edges_s[:-1], side="right")
    billed_month = np.searchsorted(month_starts_s, tariff.peak_time_s, side="right")
    limits_w = np.empty(signal.cost.shape)
    for row in range(0, len(issued_s), _ROWS_PER_SOLVE):
        now = history_count + row
        steps, past = slice(now, now + step_count), slice(min(first_known, now), now)
        # Beyond a day ahead, a workload's forecast depends on data after `now`, so its first day repeats.
        known = now + np.arange(step_count) % round(DAY_S / step_s)
        load_w = forecast_day_ahead(net_w[past], step_s, step_count)[0]
        billed_w = tariff.peak_so_far_w if months[now] == billed_month else 0.0
        peak_w = net_w[past][months[past] == months[now]].max(initial=billed_w)
        minimums_w = [low_w[known] * pue[steps] for low_w in minimum_w]
        arrivals_j = [
            (high_w - low_w)[known].clip(0) * pue[steps] * step_s
            for low_w, high_w in zip(minimum_w, upper_w, strict=True)
        ]
        demand_j = (load_w + sum(minimums_w)) * step_s + sum(arrivals_j)
        problem = Problem(
            step_s=np.full(step_count, step_s),
            load_w=load_w.clip(0),
            solar_w=(-load_w).clip(0),
            price_per_j=np.pad(signal.cost[row], (0, _ROWS_PER_SOLVE), mode="edge") / J_PER_KWH,
            cap_w=cap_w[steps],
            demand_charge_per_w=tariff.demand_charge_per_w,
            peak_so_far_w=peak_w,
            flexible=tuple(
                FlexibleLoad(
                    _subtract_final_backlog(arrival_j, demand_j, forecasts[key].max_delay_s / step_s),
                    forecasts[key].max_delay_s,
                    low_w,
                )
                for key, low_w, arrival_j in zip(loads, minimums_w, arrivals_j, strict=True)
            ),
        )
        solution = planner.solve(problem).solution
        budget_w = (solution.budget_w[index] + solution.peak_w - solution.grid_w) / pue[steps]
        windows_w = np.lib.stride_tricks.sliding_window_view(budget_w, column_count)
        limits_w[row : row + _ROWS_PER_SOLVE] = windows_w[: min(_ROWS_PER_SOLVE, len(issued_s) - row)]
    return limits_w


def _subtract_final_backlog(arrival_j: Floats, demand_j: Floats, delay_steps: float) -> Floats:
    """Return `arrival_j` without the energy that a constant import would serve after the horizon.

    The model serves all arrivals within its horizon, which would raise the peak if the last steps have a high load.
    The backlog is the largest excess of the site's `demand_j` over its mean in a suffix of the horizon. Only arrivals
    in the last `delay_steps` steps count, because their deadlines are beyond the horizon.
    """
    suffix_length = int(min(delay_steps, len(arrival_j) - 1))  # another workload's delay can exceed the horizon
    backlog_j = (demand_j - demand_j.mean())[::-1][:suffix_length].cumsum().max(initial=0.0)
    arrived_j = arrival_j.cumsum()
    due_j = max(arrived_j[-1] - backlog_j, arrived_j[-1 - suffix_length])
    return np.diff(np.minimum(arrived_j, due_j), prepend=0.0)


def _measure_net_load(
    inputs: PowerInputs, results: Mapping[str, SectionResult], excluded: set[str], edges_s: Floats
) -> tuple[Floats, int]:
    """The mean of the load and the other workloads, less solar, in each step; and the first step with readings."""
    net_w, known_from_s = np.zeros(len(edges_s) - 1), [-np.inf if inputs.load else 0.0]
    for metered, sign in ((inputs.load, 1), (inputs.solar, -1)):
        if metered:
            net_w += sign * _compute_means(metered.extend_power(edges_s[0], edges_s[-1]), edges_s - edges_s[0])
            known_from_s.append(metered.start_s)
    for name, result in results.items():
        if name not in excluded and isinstance(result, WorkloadResult):
            power = combine_powers(np.multiply, extend_power(name, result, inputs).plan, inputs.pue)
            net_w += _compute_means(power, edges_s)
    return net_w, int(np.searchsorted(edges_s, max(known_from_s)))


def _compute_means(power: StepPower, edges_s: Floats) -> Floats:
    """The first value of `power` also holds before its time 0."""
    return np.diff(power.shift_origin(edges_s[0]).integrate_energy_j(edges_s - edges_s[0])) / np.diff(edges_s)
