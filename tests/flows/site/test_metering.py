import numpy as np
import pytest

from flows.site.metering import measure_power
from simcore.steps import StepPower

SPIKE = StepPower([0, 1000, 1060], [100, 1000, 100])  # 60 s at 1 kW


@pytest.mark.parametrize(
    ("window_s", "cap_w", "peak_w", "over_cap_s"),
    [(0, 500, 1000, 60), (900, 500, 160, 0), (900, 130, 160, 900), (900, np.inf, 160, 0), (86400, 116, 115, 0)],
)
def test_spike_matches_hand_calculation(window_s, cap_w, peak_w, over_cap_s):
    reading = measure_power(SPIKE, StepPower.constant(cap_w), 3600, window_s)
    assert (reading.peak_w, reading.over_cap_s) == pytest.approx((peak_w, over_cap_s), abs=1e-3)
    assert reading.max_excess_w == pytest.approx(max(peak_w - cap_w, 0))


def test_window_is_not_tied_to_clock():
    """No quarter of an hour on the clock has more than half of the spike."""
    power = StepPower([0, 870, 930], [0, 900, 0])
    assert measure_power(power, StepPower.constant(45), 1800, 900).max_excess_w == pytest.approx(15)


def draw_steps(rng):
    times_s = np.r_[0, np.unique(rng.integers(1, 100, 8))]
    return StepPower(times_s, rng.uniform(0, 100, len(times_s)))


@pytest.mark.parametrize("seed", range(30))
def test_reading_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    power, cap = draw_steps(rng), draw_steps(rng)
    window_s, grid_s = int(rng.integers(1, 30)), (np.arange(10_000) + 0.5) / 100
    kernel = np.full(100 * window_s, 1 / (100 * window_s))
    power_w, cap_w = (np.convolve(steps.sample_watts(grid_s), kernel, "valid") for steps in (power, cap))
    is_over = power_w > cap_w + 1e-6
    reading = measure_power(power, cap, 100, window_s)
    assert (reading.peak_w, reading.max_excess_w) == pytest.approx((power_w.max(), max((power_w - cap_w).max(), 0)))
    assert reading.over_cap_s == pytest.approx(is_over.sum() / 100 + (window_s if is_over[0] else 0), abs=0.1)
