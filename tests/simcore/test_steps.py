"""Tests of `StepPower` and its operations."""

import numpy as np
import pytest
from pydantic import TypeAdapter

from simcore.steps import StepPower, combine_powers

TIMES_S = np.arange(0, 60) + 0.5


def build_random_power(seed):
    rng = np.random.default_rng(seed)
    times_s = np.r_[0, np.unique(rng.integers(1, 40, 6))]
    return StepPower(times_s, rng.integers(-3, 4, len(times_s)))


def find_watts_linearly(power, time_s):
    return [watts for start_s, watts in zip(power.times_s, power.watts, strict=True) if start_s <= time_s][-1]


@pytest.mark.parametrize("seed", range(20))
def test_shift_truncate_and_combine_match_linear_search(seed):
    power, other_power, shift_s = build_random_power(seed), build_random_power(seed + 100), 3 * seed - 20
    assert power.shift_origin(shift_s, 9).sample_watts(TIMES_S).tolist() == [
        find_watts_linearly(power, time_s + shift_s) if time_s + shift_s >= 0 else 9 for time_s in TIMES_S
    ]
    assert power.truncate_at(seed, 9).sample_watts(TIMES_S).tolist() == [
        find_watts_linearly(power, time_s) if time_s < seed else 9 for time_s in TIMES_S
    ]
    minimum = combine_powers(np.minimum, power, other_power)
    assert minimum.sample_watts(TIMES_S).tolist() == [
        min(find_watts_linearly(power, time_s), find_watts_linearly(other_power, time_s)) for time_s in TIMES_S
    ]
    assert np.diff(minimum.watts).all()
    assert power.integrate_energy_j(60) == sum(find_watts_linearly(power, time_s) for time_s in TIMES_S)


def test_sampling_and_energy_match_hand_calculation():
    power = StepPower([0, 10], [5, 2])
    assert power.sample_watts([0, 9.9, 10, 99]).tolist() == [5, 5, 2, 2]
    assert power.integrate_energy_j([4, 15]).tolist() == [20, 60]


def test_duplicate_times_are_rejected():
    with pytest.raises(ValueError, match="times_s must start at 0, increase strictly"):
        StepPower([0, 0], [1, 2])


def test_negative_power_subtracts_energy():
    power = StepPower([0, 10, 30], [100, -80, 50])
    assert power.sample_watts([5, 10, 30]).tolist() == [100, -80, 50]
    # 100 W for 10 s is 1,000 J. At -80 W, that is cancelled after 12.5 s and is -600 J after 20 s. Then 50 W for 4 s.
    assert power.integrate_energy_j([10, 22.5, 30, 34]).tolist() == [1000, 0, -600, -400]


@pytest.mark.parametrize(
    ("times_s", "watts", "message"),
    [
        ([0], [np.nan], "watts must not be NaN"),
        ([0, 10], [-5, np.nan], "watts must not be NaN"),
        ([0, 10], [5, -np.inf], "watts must not be NaN or -inf"),
        ([np.nan], [5], "times_s must start at 0"),
        ([0, np.nan], [5, 2], "times_s must start at 0, increase strictly"),
        ([0, np.inf], [5, 2], "times_s must be finite"),
    ],
)
def test_nan_and_invalid_infinities_are_rejected(times_s, watts, message):
    with pytest.raises(ValueError, match=message):
        StepPower(times_s, watts)


def test_pydantic_json_round_trip_is_exact():
    # JSON numbers cannot represent infinity, and 0.1 + 0.2 needs all 17 significant digits.
    expected = StepPower([0, 0.1 + 0.2, 1e9], [-1 / 3, 0, np.inf])
    adapter = TypeAdapter(StepPower)
    actual = adapter.validate_json(adapter.dump_json(expected))
    assert isinstance(actual, StepPower)
    np.testing.assert_array_equal(actual.times_s, expected.times_s, strict=True)
    np.testing.assert_array_equal(actual.watts, expected.watts, strict=True)
