"""The split of the headroom between the workflows and the batch queue, against hand calculations."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from flows.site.sharing import compute_share
from flows.workloads.base import BudgetPair, FlexibleLoad, LoadForecast
from simcore.steps import StepPower

INPUTS = SimpleNamespace(
    windows=dict.fromkeys(["workflows", "batch"]),
    timeline=SimpleNamespace(starts_s={"workflows": 0.0, "batch": 0.0}),
    settings=SimpleNamespace(workflow_share=0.25),
    horizon_s=86400.0,
)


def build_hourly_pair(*watts):
    power = StepPower(3600.0 * np.arange(len(watts)), watts)
    return BudgetPair(power, power)


def sample_share_w(headroom_w, expected_w, upper_w, hours):
    """The batch machine's minimum is 100 W, which `headroom_w` excludes."""
    load = FlexibleLoad(*(build_hourly_pair(*watts) for watts in ([100], expected_w, upper_w, [0])))
    share = compute_share(
        "workflows", build_hourly_pair(*headroom_w), INPUTS, {"batch": LoadForecast(flexible_load=load)}
    )
    validation_w, horizon_w = (part.sample_watts(3600.0 * np.array(hours)).tolist() for part in share)
    assert validation_w == pytest.approx(horizon_w)
    return validation_w


def test_unused_power_goes_to_workflows_and_weight_applies_in_contention():
    assert sample_share_w([1000], [100, 200], [100, 400, 5000], [0, 1, 2]) == pytest.approx([1000, 700, 250])


def test_backlog_of_dip_keeps_batch_share_until_it_is_served():
    """300 Wh queue in the dip. The batch share is then 450 W above its arrivals, which serves them in 40 minutes."""
    share_w = sample_share_w([0, 1000], [400], [400], [0.5, 1.1, 1.4, 1.6, 1.9])
    assert share_w == pytest.approx([0, 250, 250, 1000 - 600, 700], abs=0.1)


def test_forecast_beyond_one_day_is_not_used():
    assert sample_share_w([1000], [100], [100], [23, 25]) == pytest.approx([1000, 250])


def test_infinite_headroom_stays_infinite():
    assert sample_share_w([math.inf, 0, math.inf], [400], [400], [0, 1, 2]) == [math.inf, 0, math.inf]


def test_last_workload_has_no_share():
    assert compute_share("batch", build_hourly_pair(1000), INPUTS, {}) is None
