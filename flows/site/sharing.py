"""Splits the headroom between flexible workloads: by weight, plus what the others are forecast not to use."""

import math
from collections.abc import Mapping

import numpy as np

from flows.site.inputs import PowerInputs
from flows.site.timeline import select_inflexible
from flows.workloads.base import BudgetPair, LoadForecast
from joulery_values.units import DAY_S
from optim.site.rolling_outlook import reduce_steps
from simcore.arrays import Floats
from simcore.steps import StepPower, combine_powers

_STEP_S = 900.0
_LOOKAHEAD_S = DAY_S  # beyond it, a `flexible_load` depends on data from after the workload is planned
_BACKLOG_TOLERANCE_S = 1e-3  # of the headroom

type _Demand = tuple[StepPower, StepPower]  # the expected and the upper power above the minimum


def compute_share(
    name: str, headroom: BudgetPair, inputs: PowerInputs, forecasts: Mapping[str, LoadForecast]
) -> BudgetPair | None:
    """Return the part of `headroom` that the workload `name` may plan on, or None if no flexible workload follows it.

    It is at least `workflow_share` of `headroom`. The later workloads get whatever it does not reserve of that.

    Args:
        name: A flexible workload.
        headroom: Its limit, which excludes the minimum of the later workloads. The validation counts from its time 0.
        inputs: The settings and the time axis.
        forecasts: The forecast of every workload.
    """
    names, starts_s, weight = [*inputs.windows], inputs.timeline.starts_s, inputs.settings.workflow_share
    later = names[names.index(name) + 1 :]
    others = [other for other in later if other not in select_inflexible(later)]
    if not others:
        return None
    loads = {other: load for other in others if (load := forecasts[other].flexible_load)}
    if len(loads) < len(others):
        return headroom.map_watts(lambda headroom_w: weight * headroom_w)
    validation: list[_Demand] = []
    horizon: list[_Demand] = []
    for other, load in loads.items():
        expected, upper = (pair.map_watts(np.subtract, load.minimum) for pair in (load.expected, load.upper))
        origin_s = starts_s[name] - starts_s[other]
        validation.append((expected.validation.shift_origin(origin_s), upper.validation.shift_origin(origin_s)))
        horizon.append((expected.horizon, upper.horizon))
    return BudgetPair(
        _subtract_claims(headroom.validation, validation, weight, _LOOKAHEAD_S),
        _subtract_claims(headroom.horizon, horizon, weight, min(_LOOKAHEAD_S, inputs.horizon_s)),
    )


def _subtract_claims(headroom: StepPower, demands: list[_Demand], weight: float, end_s: float) -> StepPower:
    """Return `headroom` less the power that `demands` claim before `end_s`, but at least `weight` times `headroom`."""
    if weight == 1 or np.isinf(headroom.watts).all():
        return headroom
    edges_s = np.linspace(0, end_s, math.ceil(end_s / _STEP_S) + 1)
    claim_w = _compute_claim_w(combine_powers(lambda watts: (1 - weight) * watts, headroom), demands, edges_s)
    claim = StepPower(edges_s, np.r_[claim_w, math.inf])

    def compute_share_w(headroom_w: Floats, claim_w: Floats) -> Floats:
        return np.maximum(weight * headroom_w, headroom_w - np.where(np.isinf(headroom_w), 0, claim_w))

    return combine_powers(compute_share_w, headroom, claim)


def _compute_claim_w(share: StepPower, demands: list[_Demand], edges_s: Floats) -> Floats:
    """Return the upper power of `demands` in each step, or more where their energy has been queued under `share`.

    The site model serves that backlog as early as `share` allows. The claim is infinite while a backlog remains.
    """
    step_s = np.diff(edges_s)
    share_w = reduce_steps(np.minimum, share, edges_s)
    upper_w = np.sum([reduce_steps(np.maximum, upper, edges_s) for _, upper in demands], axis=0).clip(0)
    arrivals_j = np.array([np.diff(expected.integrate_energy_j(edges_s)) for expected, _ in demands]).clip(0)
    if (arrivals_j.sum(axis=0) <= share_w * step_s).all() or (upper_w >= share_w).all():
        return np.asarray(upper_w)  # there is no backlog, or the whole share is claimed without it

    from optim.site import FlexibleLoad, Problem, solve  # most sites import no solver

    flexible = tuple(FlexibleLoad(arrival_j, max_delay_s=0.0) for arrival_j in arrivals_j)
    solution = solve(Problem(step_s, load_w=0.0, cap_w=share_w, flexible=flexible)).solution
    has_backlog = solution.late_j.sum(axis=0) > _BACKLOG_TOLERANCE_S * share_w
    return np.where(has_backlog, math.inf, np.maximum(upper_w, solution.budget_w.sum(axis=0)))
