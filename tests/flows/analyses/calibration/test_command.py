"""`joulery calibrate` and `[calibration]`, on a synthetic site."""

import json

import numpy as np
import pandas as pd
import pytest

from flows import InputError, run_stage
from flows.calibration_file import read_calibration
from flows.run_config import configure_scheduled_run
from flows.runner import execute_run

ORIGIN_S, READING_COUNT, NODES = 30_000, 960, 40
KEYS = {"jobs": "jobs.csv", "meter": "meter.csv", "nodes": NODES}


@pytest.fixture(autouse=True)
def meter(tmp_path, monkeypatch):
    """Write the log and the meter: 100 W for an idle node, and 300 or 420 W by user. The meter is 10 minutes late."""
    monkeypatch.chdir(tmp_path)
    rng, count = np.random.default_rng(0), 150
    start, length = np.sort(np.r_[0, rng.integers(READING_COUNT, size=count - 1)]), rng.integers(3, 30, count)
    nodes, is_hot = rng.integers(1, 4, count), rng.random(count) < 0.5
    jobs = {"job": range(count), "submit_s": ORIGIN_S + 300 * start, "runtime_s": 300 * length, "nodes": nodes}
    pd.DataFrame(jobs).assign(user=np.where(is_hot, "hot", "cool"), limit_s=9000).to_csv("jobs.csv", index=False)
    steps = np.arange(READING_COUNT)
    is_running = (steps[:, None] >= start) & (steps[:, None] < start + length)
    watts = (100 * NODES + is_running @ (nodes * np.where(is_hot, 320, 200))) * rng.normal(1, 0.003, READING_COUNT)
    watts[[*range(100, 105), *range(700, 705)]] = 0
    table = pd.DataFrame({"time": ORIGIN_S + 600 + 300 * steps, "watts": watts.round(1)})
    table.to_csv("meter.csv", index=False)
    return table


def test_command_recovers_site_and_writes_every_reading(joulery, meter, tmp_path):
    joulery("calibrate", "jobs.csv", "meter.csv", "--nodes", NODES, "--out", "out")
    fit, summary = pd.read_csv("out/fit.csv"), json.loads((tmp_path / "out/summary.json").read_text())
    assert list(fit) == ["time_s", "measured_w", "predicted_w", "upper_w", "is_test"]
    assert fit[["time_s", "measured_w"]].to_numpy().tolist() == meter.to_numpy().tolist()
    assert fit["is_test"].tolist() == [False] * 480 + [True] * 480
    test, calibration = fit.query("is_test and measured_w > 0"), read_calibration(tmp_path / "out")
    assert calibration.error == pytest.approx(abs(test["predicted_w"] / test["measured_w"] - 1).mean(), rel=0.02)
    assert calibration.error < 0.005
    assert calibration.exceedance == pytest.approx((test["measured_w"] > test["upper_w"]).mean(), abs=1e-3)
    job_w = calibration.model.predict_job_watts(pd.DataFrame({"user": ["cool", "hot"], "nodes": 1}), True)
    assert job_w == pytest.approx([300, 420], rel=0.015)
    assert summary["clock_offset_s"] == pytest.approx(600, abs=20)
    assert (summary["dropouts"], summary["gap_s"], summary["drifted"]) == (10, 3000, None)
    assert any("no recorded start" in note for note in summary["notes"])


def test_test_half_does_not_change_predictions_and_is_flagged_as_drift(meter):
    expected = run_stage("calibration", "out", **KEYS).table("fit.csv")
    assert run_stage("calibration", "out", **KEYS).summary["drifted"] is False
    meter.loc[480:, "watts"] *= 1.2
    meter.to_csv("meter.csv", index=False)
    run = run_stage("calibration", "out", **KEYS)
    pd.testing.assert_frame_equal(run.table("fit.csv").drop(columns="measured_w"), expected.drop(columns="measured_w"))
    assert run.summary["error"] == pytest.approx(1 / 6, abs=0.005)
    assert run.summary["drifted"] is True
    assert "below the meter" in run.summary["warnings"][0]


def test_scheduled_site_feeds_batch_and_flags_drift(meter, tmp_path):
    (site := tmp_path / "site.toml").write_text(
        f'[power]\ncap_w = 30000\n[calibration]\njobs = "jobs.csv"\nmeter = "meter.csv"\nnodes = {NODES}\n'
        f'[batch]\njobs = "jobs.csv"\nnodes = {NODES}\npolicy = "easy"\ncompare = false\nshed = false\n'
    )
    summary = execute_run(configure_scheduled_run(site, tmp_path / "out")).summary
    assert summary["batch"]["model_error"] == summary["calibration"]["error"]
    meter.assign(watts=1.1 * meter["watts"]).to_csv("meter.csv", index=False)
    assert execute_run(configure_scheduled_run(site, tmp_path / "out")).summary["calibration"]["drifted"] is True


def test_result_survives_serialization(assert_round_trip):
    assert_round_trip("calibration", **KEYS)


@pytest.mark.parametrize(
    ("change_meter", "keys", "message"),
    [
        (lambda table: table.assign(time=pd.to_datetime(table["time"] + 1.7e9, unit="s")), {}, "times are elapsed"),
        (lambda table: table.assign(time=table["time"] + 10**6), {}, "0 of its readings overlap"),
        (lambda table: table[:10], {}, "it has 10 readings"),
        (lambda table: table.assign(watts=0), {}, "0 readings above 0 W"),
        (lambda table: table.assign(watts=table["watts"].where(table.index < 480, 0)), {}, "all 0 W"),
        (lambda table: table, {"nodes": None}, "^nodes is missing, and jobs.csv does not give the node count"),
        (lambda table: table, {"nodes": 2}, "has 3 nodes"),
    ],
)
def test_invalid_input_is_rejected(meter, change_meter, keys, message):
    change_meter(meter).to_csv("meter.csv", index=False)
    with pytest.raises(InputError, match=message):
        run_stage("calibration", "out", **KEYS | keys)


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "not JSON"), ("[]", "no key 'format'"), ('{"format": 2}', "format is 2"), ('{"format": 1}', "nodes is")],
)
def test_invalid_calibration_file_is_rejected(tmp_path, content, message):
    (path := tmp_path / "calibration.json").write_text(content)
    with pytest.raises(InputError, match=message):
        read_calibration(path)


def test_readings_before_the_export_window_are_not_fitted(meter):
    """Like `sacct -S`, the log omits the jobs that ended before reading 400, and keeps a long job that spans it."""
    jobs, window_start_s = pd.read_csv("jobs.csv"), ORIGIN_S + 300 * 400
    jobs.loc[len(jobs)] = [999, ORIGIN_S, 300 * 420, 1, "cool", 200_000]
    jobs[jobs["submit_s"] + jobs["runtime_s"] >= window_start_s].to_csv("jobs.csv", index=False)
    meter.loc[(meter.index < 420) & (meter["watts"] > 0), "watts"] += 200
    meter.to_csv("meter.csv", index=False)
    summary = run_stage("calibration", "out", **KEYS).summary
    assert summary["error"] < 0.005
    assert summary["headroom"] < 0.03
    assert (summary["idle_w"], summary["readings"]) == (pytest.approx(100, rel=0.01), READING_COUNT)
