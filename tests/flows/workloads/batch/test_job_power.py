"""Job power is predicted from earlier jobs only, and the limit holds on the measured draw."""

import numpy as np
import pandas as pd
import pytest

from flows.runner import run_stage
from flows.workloads.batch.job_power import MIN_TRAINING_JOBS, predict_job_watts


def run_batch(directory, node_w, submit_s, **keys):
    """Replay one-node jobs of 100 s, whose measured power is `node_w`."""
    columns = {"submit_s": submit_s, "runtime_s": 100, "limit_s": 200, "nodes": 1, "name": "app"}
    jobs = pd.DataFrame({"job": range(len(node_w)), **columns, "energy_j": 100 * np.array(node_w)})
    jobs.to_csv(directory / "jobs.csv", index=False)
    keys = {"nodes": 4, "idle_w": 0, "policy": "easy", "compare": False, "shed": False} | keys
    return run_stage("batch", directory / "out", jobs=directory / "jobs.csv", **keys)


def test_small_history_gives_running_maximum_by_name():
    history = pd.DataFrame({"end_s": [30, 10, 20], "node_w": [150, 100, 400], "name": ["a", "a", "b"], "submit_s": 0})
    jobs = pd.DataFrame(
        {"submit_s": [35, 5, 25, 25], "name": ["a", "a", "a", "new"], "node_w": 999}, index=[7, 3, 5, 1]
    )
    watts = predict_job_watts(history, jobs)
    np.testing.assert_array_equal(watts.upper_w, [150, np.nan, 100, 400])
    assert np.isnan(watts.mean_w).all()


def test_large_history_gives_mean_and_quantile_of_pending_jobs():
    rng, submit_s = np.random.default_rng(0), 10.0 * np.arange(MIN_TRAINING_JOBS)
    names = rng.choice(["low", "high"], len(submit_s))
    node_w = np.where(names == "low", 200, 400) * rng.normal(1, 0.05, len(names))
    history = pd.DataFrame({"submit_s": submit_s, "end_s": submit_s + 5, "node_w": node_w, "name": names})
    watts = predict_job_watts(history, pd.DataFrame({"submit_s": 1e5, "name": ["low", "high"]}))
    assert watts.mean_w == pytest.approx([200, 400], rel=0.05)
    assert watts.upper_w == pytest.approx(np.array([200, 400]) * (1 + 1.645 * 0.05), rel=0.05)


def test_upper_watts_never_exceed_earlier_maximum():
    submit_s = 10.0 * np.arange(MIN_TRAINING_JOBS)
    node_w = np.random.default_rng(0).choice([30.0, 180.0], len(submit_s))
    history = pd.DataFrame({"submit_s": submit_s, "end_s": submit_s + 5, "node_w": node_w, "name": ""})
    assert np.nanmax(predict_job_watts(history, history).upper_w) == 180


def test_admission_ignores_own_measurement(tmp_path):
    """Both later jobs draw 100 W and would fit together, but only the first job's 300 W is known."""
    run = run_batch(tmp_path, [300, 100, 100], [0, 500, 500], cap_w=400)
    assert run.table("jobs.csv")[["start_s", "power_w"]].round(3).to_numpy().tolist() == [
        [0, 300],
        [500, 100],
        [600, 100],
    ]


@pytest.mark.parametrize(("later_w", "cap_w", "expected_margin"), [(100, 210, 0), (108, 210, 0.1), (200, 390, None)])
def test_underprediction_adds_margin_until_limit_holds(tmp_path, later_w, cap_w, expected_margin):
    run = run_batch(tmp_path, [100, later_w, later_w], [0, 500, 500], cap_w=cap_w)
    assert run.summary["admission_margin"] == expected_margin
    assert run.table("jobs.csv")["power_w"].tolist() == pytest.approx([100, later_w, later_w], abs=0.01)
    assert run.table("power.csv")["total_w"].max() <= cap_w
