import numpy as np
import pandas as pd
import pytest

from flows import run_stage
from flows.analyses.forecast.config import ForecastSettings
from flows.errors import InputError
from flows.ingest.formats.demand import read_demand
from flows.ingest.formats.demand_columns import Trace

WIND = np.random.default_rng(0).normal(size=610)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("time,watts\n0,1\n10,3\n20,5\n30,7\n", [2, 6]),
        ("time,Price (EUR/MWh)\n0,-1\n10,-3\n20,5\n30,\n", [-2, 5]),
        ("time,load\n0,1 kW\n10,3000 W\n20,5 kW\n30,7 kW\n", [2, 6]),
        ("time,solar_kwh\n0,1\n10,3\n20,5\n30,2\n", [4, 7]),
        ("time,count\n0,1\n10,3\n20,5\n30,2\n", [4, 7]),
        ("time,watts\n0,1\n1,2\n13,6\n20,4\n37,6\n41,9\n", [3, 5]),
    ],
)
def test_gauges_are_averaged_and_counts_summed(tmp_path, text, expected):
    (path := tmp_path / "trace.csv").write_text(text)
    (values,) = read_demand(ForecastSettings(demand=path, step=20)).values.values()
    assert values.tolist() == expected


def test_workload_rejects_gauges(tmp_path):
    (path := tmp_path / "trace.csv").write_text("time,watts\n0,1\n10,3\n")
    with pytest.raises(InputError, match="only `joulery forecast` reads"):
        read_demand(Trace(demand=path, rows="gauges"))


def forecast_price(directory, **keys):
    time = pd.date_range("2027-01-01", periods=len(WIND), freq="h")
    pd.DataFrame({"time": time, "price": -10 * WIND})[:600].to_csv(directory / "price.csv", index=False)
    pd.DataFrame({"time": time, "wind <b>": WIND}).to_csv(directory / "wind.csv", index=False)
    files = {"demand": directory / "price.csv", "known": directory / "wind.csv"}
    return run_stage("forecast", directory / "out", context=12, horizon=10, **files, **keys)


def test_known_covariate_predicts_signed_series(tmp_path):
    run = forecast_price(tmp_path, model="linear")
    table = run.table("forecast.csv")
    assert np.abs(table["p50"] + 10 * WIND[600:]).mean() < 4  # 8 without the covariate
    assert run.summary["peak_p90_by_series"]["price"] >= table["p90"].max()


def test_report_names_covariate_as_text(tmp_path):
    forecast_price(tmp_path, model="tft", train_steps=2)
    assert "wind &lt;b&gt;" in (tmp_path / "out" / "report.html").read_text()
