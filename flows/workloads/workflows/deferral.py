"""Selects how long the workflows wait before they start."""

import numpy as np

from optim.cost_signal import CostSignal
from simcore.steps import StepPower, combine_powers


def estimate_cost(power: StepPower, signal: CostSignal, delay_s: float = 0.0) -> float:
    """Return joules x marginal cost of `power`, started `delay_s` after time 0, by the row that is known at time 0.

    The row's last column also applies after its end. The result is 0 if no row has been issued.
    """
    row = int(np.searchsorted(signal.issued_s, 0.0, side="right")) - 1
    if row < 0:
        return 0.0
    times_s, first_s = signal.step_s * np.arange(signal.cost.shape[1]), delay_s - signal.issued_s[row]
    limit_w = np.full(len(times_s), np.inf) if signal.soft_limit_w is None else signal.soft_limit_w[row]
    rate = combine_powers(
        lambda power_w, cost, soft_w: power_w * cost + (power_w - soft_w.clip(0)).clip(0) * signal.excess_cost,
        power,
        *(StepPower(times_s, values).shift_origin(first_s) for values in (signal.cost[row], limit_w)),
    )
    return float(rate.integrate_energy_j(power.times_s[-1]))


def select_delay_s(power: StepPower, signal: CostSignal, max_delay_s: float) -> float:
    """Return the shortest delay up to `max_delay_s` with the lowest cost, among 0 and the starts of the columns."""
    starts_s = signal.issued_s[signal.issued_s <= 0].max(initial=-np.inf) + signal.step_s * np.arange(
        signal.cost.shape[1]
    )
    delays_s = np.r_[0.0, starts_s[(starts_s > 0) & (starts_s < max_delay_s)], max_delay_s]
    costs = np.array([estimate_cost(power, signal, delay_s) for delay_s in delays_s])
    return float(delays_s[(costs <= costs.min() + 1e-9 * np.abs(costs).max()).argmax()])


def delay_cap(cap: StepPower, delay_s: float) -> StepPower:
    """Return `cap` with 0 W before `delay_s`."""
    return combine_powers(np.minimum, cap, StepPower([0.0, delay_s], [0.0, np.inf]))
