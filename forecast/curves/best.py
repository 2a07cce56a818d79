"""The optimal cap of a curve, by the paper's SLSQP, started from the lowest local minima of a fine grid."""

import math

import numpy as np

from forecast.curves.curve import Curve
from forecast.series import Floats
from joulery_values.arguments import convert_arguments

GOALS = {"energy": 1, "energy-delay": 2}  # the exponent of runtime in each objective
_GRID_SIZE = 257
_MAX_START_COUNT = 3
_TOLERANCE = 1e-9


@convert_arguments
def best_cap(curve: Curve, goal: str = "energy", max_slowdown: float = math.inf) -> float:
    """Find the cap that minimizes energy or the energy-delay product, within the measured range.

    Args:
        curve: The application's fitted curve.
        goal: "energy" for power * runtime, or "energy-delay" for power * runtime ** 2.
        max_slowdown: The fraction by which the runtime may exceed the runtime at the highest cap.

    Returns:
        The cap in watts. If several caps are optimal, it is the highest of them.

    Raises:
        ValueError: `goal` is unknown, or `max_slowdown` is negative or NaN.
    """
    from scipy.optimize import minimize

    if goal not in GOALS or not max_slowdown >= 0:
        raise ValueError(
            f"goal is {goal!r} and max_slowdown is {max_slowdown}; goal must be one of {', '.join(GOALS)}, and "
            "max_slowdown must be non-negative"
        )
    min_cap_w, max_cap_w = curve.sweep.cap_w[[0, -1]]
    reference_w, reference_s = curve.power_w(max_cap_w), curve.runtime_s(max_cap_w)

    # SLSQP's tolerances are absolute, so caps and costs are normalized by their values at the highest cap.
    def convert_to_watts(fraction: Floats) -> Floats:
        return np.clip(fraction * max_cap_w, min_cap_w, max_cap_w)

    def compute_cost(caps_w: Floats) -> Floats:
        return curve.power_w(caps_w) / reference_w * (curve.runtime_s(caps_w) / reference_s) ** GOALS[goal]

    def compute_slack(caps_w: Floats) -> Floats:
        return 1 + max_slowdown - curve.runtime_s(caps_w) / reference_s

    def compute_constrained_cost(caps_w: Floats) -> Floats:
        return np.where(compute_slack(caps_w) >= -_TOLERANCE, compute_cost(caps_w), np.inf)

    grid_w = np.union1d(np.linspace(min_cap_w, max_cap_w, _GRID_SIZE), curve.sweep.cap_w)
    constraint = {"type": "ineq", "fun": lambda fraction: compute_slack(convert_to_watts(fraction)) - _TOLERANCE}
    refined_fractions = [
        minimize(
            lambda fraction: compute_cost(convert_to_watts(fraction))[0],
            [grid_w[index] / max_cap_w],
            method="SLSQP",
            bounds=[(grid_w[max(index - 1, 0)] / max_cap_w, grid_w[min(index + 1, len(grid_w) - 1)] / max_cap_w)],
            constraints=[constraint] if math.isfinite(max_slowdown) else [],
            options={"ftol": 1e-10, "maxiter": 15},
        ).x[0]
        for index in _find_local_minima(compute_constrained_cost(grid_w))
    ]
    candidates_w = np.r_[grid_w, convert_to_watts(np.array(refined_fractions))]
    costs = compute_constrained_cost(candidates_w)
    return float(candidates_w[costs <= costs.min() + _TOLERANCE].max())


def _find_local_minima(costs: Floats) -> list[int]:
    """Find the indexes of the `_MAX_START_COUNT` lowest local minima, excluding the interior of a plateau."""
    padded = np.r_[np.inf, costs, np.inf]
    min_neighbor, max_neighbor = np.minimum(padded[:-2], padded[2:]), np.maximum(padded[:-2], padded[2:])
    minima = np.flatnonzero((costs <= min_neighbor) & (costs + _TOLERANCE < max_neighbor))
    return minima[np.argsort(costs[minima])[:_MAX_START_COUNT]].tolist()
