import json

import numpy as np
import pandas as pd
import pytest

from flows import run_stage

STEPS = np.arange(1500)
COUNTS = np.random.default_rng(0).poisson(40 + 25 * np.sin(STEPS * 2 * np.pi / 50))
SMALL_MODEL = {"context": 60, "horizon": 20, "train_steps": 10}


def write_trace(directory, **series):
    time = pd.date_range("2027-01-01", periods=len(STEPS), freq="min")
    frames = [pd.DataFrame({"time": time, "series": name, "count": counts}) for name, counts in series.items()]
    pd.concat(frames).to_csv(directory / "trace.csv", index=False)
    return directory / "trace.csv"


def test_command_backtests_last_fifth_of_each_series(tmp_path, joulery):
    path, out = write_trace(tmp_path, shop=COUNTS, flat=np.full(1500, 3)), tmp_path / "out"
    result = joulery(
        "forecast", path, "--step", "1min", "--context", 60, "--horizon", 20, "--train-steps", 10, "--out", out
    )
    assert result.status == 0
    backtest, predictions = pd.read_csv(out / "backtest.csv"), pd.read_csv(out / "forecast.csv")
    assert list(backtest) == ["series", "model", "origin", "time", "actual", "p10", "p50", "p90"]
    chosen = backtest.query("series == 'shop' and model == 'chosen'")
    assert chosen["actual"].tolist() == COUNTS[1200:].tolist()
    assert chosen["origin"].unique()[:2].tolist() == ["2027-01-01T20:00:00", "2027-01-01T20:20:00"]
    assert (chosen["actual"] - chosen["p50"]).abs().mean() < 8  # Poisson noise alone gives 5, and the mean 17
    assert (predictions["time"].min(), len(predictions)) == ("2027-01-02T01:00:00", 40)
    assert (predictions.query("series == 'flat'")["p50"] == 3).all()
    assert json.loads((out / "summary.json").read_text())["chosen_by_series"]["shop"] == predictions["model"][0]
    assert "What the TFT attends to" in (out / "report.html").read_text()


@pytest.mark.usefixtures("shorten_training")
def test_training_excludes_test_window(tmp_path):
    runs = [
        run_stage("forecast", tmp_path / name, demand=write_trace(tmp_path, shop=counts), **SMALL_MODEL)
        for name, counts in [("a", COUNTS), ("b", np.r_[COUNTS[:1200], 3 * COUNTS[1200:]])]
    ]
    first = [run.table("backtest.csv").drop(columns="actual").query("origin == origin.min()") for run in runs]
    pd.testing.assert_frame_equal(*first)
    assert runs[0].summary["chosen"] == runs[1].summary["chosen"]


@pytest.mark.usefixtures("shorten_training")
def test_model_is_reused_unless_corrupt_or_history_changed(tmp_path):
    def run_forecast(counts=COUNTS):
        return run_stage(
            "forecast", tmp_path / "out", demand=write_trace(tmp_path, shop=counts), model="linear", **SMALL_MODEL
        )

    first = run_forecast()
    table = first.table("forecast.csv")
    assert (first.summary["model_reused"], run_forecast().summary["model_reused"]) == (False, True)
    pd.testing.assert_frame_equal(table, first.table("forecast.csv"))
    (first.folder / "forecast.model").write_bytes(b"damaged")
    assert not run_forecast().summary["model_reused"]
    assert not run_forecast(5 * COUNTS).summary["model_reused"]


def test_invalid_option_is_named_in_error(tmp_path, joulery):
    result = joulery("forecast", write_trace(tmp_path, shop=COUNTS), "--horizon", 0, "--out", tmp_path / "out")
    assert result.status == 2
    assert "--horizon is 0" in result.err


def test_two_weeks_of_hourly_data_capture_daily_season(tmp_path):
    hours = np.arange(14 * 24)
    counts = np.random.default_rng(0).poisson(1000 + 800 * np.sin(hours * 2 * np.pi / 24))
    pd.DataFrame({"time": 3600 * hours, "count": counts}).to_csv(tmp_path / "trace.csv", index=False)
    losses = (
        run_stage("forecast", tmp_path / "out", demand=tmp_path / "trace.csv")
        .table("scores.csv")
        .set_index("model")["pinball"]
    )
    assert losses["chosen"] < losses["moving-average"] / 5


@pytest.mark.parametrize("model", ["last-value", "tft"])
@pytest.mark.usefixtures("shorten_training")
def test_traces_and_result_survive_serialization(assert_round_trip, tmp_path, model):
    path = write_trace(tmp_path, shop=COUNTS, stopped=np.where(STEPS < 1100, COUNTS, np.nan))
    assert_round_trip("forecast", demand=path, model=model, **SMALL_MODEL)
