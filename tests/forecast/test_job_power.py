"""Job power prediction, on synthetic logs."""

import numpy as np
import pandas as pd
import pytest

from forecast.job_power import predict_job_power, score_job_power
from forecast.job_power.history import History


def generate_jobs(count, seed=0):
    """Watts depend on the program in the name and on the node count, with 3% noise."""
    rng = np.random.default_rng(seed)
    program, nodes, submit_s = rng.integers(3, size=count), rng.integers(1, 5, count), np.arange(count) * 60.0
    return pd.DataFrame(
        {
            "name": [f"{('vasp', 'train', 'io')[index]}.{rng.integers(4)}" for index in program],
            "nodes": nodes,
            "submit_s": submit_s,
            "end_s": submit_s + rng.integers(1, 50, count) * 60,
            "node_w": np.array([400, 300, 150])[program] * (1 - 0.04 * nodes) * rng.lognormal(0, 0.03, count),
        }
    )


def test_group_mean_matches_brute_force():
    jobs = generate_jobs(80)
    submit_s, end_s, watts, codes = (jobs[key].to_numpy() for key in ("submit_s", "end_s", "node_w", "nodes"))
    is_measured = np.arange(80) % 5 > 0
    means = History.from_times(submit_s, end_s, is_measured).group_by(codes).compute_mean(watts, 3, 100.0, 2)
    for index, mean in enumerate(means):
        ended = jobs[is_measured & (end_s <= submit_s[index]) & (codes == codes[index])]
        recent_w = ended.sort_values("end_s", kind="stable")["node_w"].tail(3)
        assert mean == pytest.approx((recent_w.sum() + 200) / (len(recent_w) + 2))


def test_prediction_does_not_depend_on_jobs_that_end_after_submission():
    jobs, now_s = generate_jobs(340), 300 * 60
    known = jobs[jobs["submit_s"] <= now_s]
    is_running = known["end_s"] > now_s
    known = known.assign(node_w=known["node_w"].mask(is_running), end_s=known["end_s"].mask(is_running))
    for actual, expected in zip(predict_job_power(jobs), predict_job_power(known), strict=True):
        np.testing.assert_allclose(actual[: len(known)], expected, rtol=1e-9)


def test_error_is_near_noise_and_p90_covers():
    score = score_job_power(generate_jobs(700))
    assert score.job_count == 350
    assert 0.02 < score.error < 0.03  # the noise alone gives 2.4%
    assert 0.85 < score.p90_coverage < 0.96


def test_pending_job_with_new_name_gets_watts_of_its_program():
    pending = pd.DataFrame({"name": ["vasp.77", "io.77"], "nodes": 1, "submit_s": np.inf})
    power = predict_job_power(pd.concat([generate_jobs(150), pending]))
    assert power.is_new_name[-2:].all()
    assert power.mean_w[-2:] == pytest.approx([384, 144], rel=0.06)
    assert (np.diff(power.quantile_w[-2:]) > 0).all()


def test_job_with_no_history_has_no_prediction():
    jobs = pd.DataFrame({"submit_s": [0, 5, 10], "end_s": [10, 5, 20], "node_w": [200, 999, 300]})
    np.testing.assert_allclose(predict_job_power(jobs).mean_w, [np.nan, np.nan, 200])
    assert predict_job_power(jobs[:0]).quantile_w.shape == (0, 3)
    assert score_job_power(jobs[:2]) is None


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="no column node_w"):
        predict_job_power(generate_jobs(3).drop(columns="node_w"))
    with pytest.raises(ValueError, match=r"quantiles is \[90\]"):
        predict_job_power(generate_jobs(3), [90])
