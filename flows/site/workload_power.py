"""Extends each workload's power over the site's whole time axis, including where it is not simulated."""

from typing import NamedTuple

import numpy as np

from flows.site.inputs import PowerInputs
from flows.workloads.base import BudgetPair, PowerHistory, PowerReservation, WorkloadResult
from flows.workloads.registry import load_workload_type
from simcore.steps import StepPower, combine_powers, merge_equal_steps


class WorkloadPower(NamedTuple):
    """A workload's IT power on the site's time axis.

    Attributes:
        plan: Under the plan.
        baseline: Under business as usual.
        upper: For an inflexible workload, `plan` where it is simulated and its upper estimate elsewhere. For a
            flexible one, its calibrated upper bound, or `plan` if it has none.
        reserve: What is withheld from later workloads, including the margin of an inflexible one.
        horizon: The most that it draws from now on.
        max_power_w: The most that a flexible workload could draw with no cap.
        end_s: When its work has ended, under both the plan and business as usual.
    """

    plan: StepPower
    baseline: StepPower
    upper: StepPower
    reserve: BudgetPair
    horizon: StepPower
    max_power_w: float
    end_s: float


def extend_power(name: str, result: WorkloadResult, inputs: PowerInputs) -> WorkloadPower:
    """Put the `result` of the workload `name`, which had a budget, on the site's time axis."""
    assert result.reservation
    extend = _extend_flexible_power if load_workload_type(name).is_flexible else _extend_inflexible_power
    return extend(name, result.power, result.reservation, inputs)


def build_idle_power(floor_w: float, committed_power: StepPower | None) -> WorkloadPower:
    """Return the power of a flexible workload that can start no work."""
    floor = StepPower.constant(floor_w)
    horizon = committed_power or floor
    return WorkloadPower(floor, floor, floor, BudgetPair(floor, horizon), horizon, floor_w, 0.0)


def _extend_flexible_power(
    name: str, power: StepPower, reservation: PowerReservation, inputs: PowerInputs
) -> WorkloadPower:
    """Its trace lists all its work, so outside that it is at rest."""
    start_s, floor = inputs.timeline.starts_s[name], StepPower.constant(inputs.windows[name].floor_w)
    simulated = power, reservation.baseline_power
    rest = floor if reservation.rest_w is None else StepPower.constant(reservation.rest_w)
    plan, baseline = (_splice_powers(rest, (start_s, own), (start_s + own.times_s[-1], rest)) for own in simulated)
    validation, horizon = reservation.reserve
    reserve = BudgetPair(_splice_powers(floor, (start_s, validation)), horizon)
    end_s = start_s + max(own.times_s[-1] for own in simulated)
    horizon_power = reservation.horizon_power or horizon
    bound = reservation.upper_power
    upper = _splice_powers(floor, (start_s, bound), (start_s + bound.times_s[-1], floor)) if bound else plan
    return WorkloadPower(plan, baseline, upper, reserve, horizon_power, reservation.max_power_w, end_s)


def _extend_inflexible_power(
    name: str, power: StepPower, reservation: PowerReservation, inputs: PowerInputs
) -> WorkloadPower:
    """Its demand goes on outside its trace, where it draws its simulated mean, and at most its reserve."""
    start_s, length_s = inputs.timeline.starts_s[name], inputs.windows[name].length_s
    validation, horizon = reservation.reserve
    plan_mean, baseline_mean = (
        StepPower.constant(float(own.integrate_energy_j(length_s)) / length_s)
        for own in (power, reservation.baseline_power)
    )
    max_reserve = StepPower.constant(validation.watts.max())
    history = reservation.history or PowerHistory(duration_s=0, plan=plan_mean, baseline=plan_mean, upper=max_reserve)
    trace_start_s, end_s = start_s - history.duration_s, start_s + length_s
    reserve = _splice_powers(max_reserve, (trace_start_s, history.upper), (start_s, validation))
    estimate = combine_powers(
        np.minimum, _splice_powers(plan_mean, (trace_start_s, history.plan), (start_s, plan_mean)), reserve
    )
    plan, upper = (
        _splice_powers(outside, (start_s, power), (end_s, outside.shift_origin(end_s)))
        for outside in (estimate, reserve)
    )
    baseline = _splice_powers(
        baseline_mean, (trace_start_s, history.baseline), (start_s, reservation.baseline_power), (end_s, baseline_mean)
    )
    with_margin = BudgetPair(reserve, horizon).map_watts(lambda watts: watts * (1 + inputs.settings.margin))
    return WorkloadPower(plan, baseline, upper, with_margin, horizon, np.inf, end_s)


def _splice_powers(first: StepPower, *segments: tuple[float, StepPower]) -> StepPower:
    """Follow `first`, and from the start time of each segment on its power, whose time 0 is then."""
    for start_s, power in segments:
        shifted = power.shift_origin(-start_s)
        head, tail = first.times_s < start_s, shifted.times_s >= start_s
        first = merge_equal_steps(
            np.r_[first.times_s[head], shifted.times_s[tail]], np.r_[first.watts[head], shifted.watts[tail]]
        )
    return first
