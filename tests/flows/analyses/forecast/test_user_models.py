"""The keys `user_models`, `quantiles` and `tft_*` of the sections that train a forecast."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from flows import run_stage
from flows.analyses.forecast.config import ForecastSettings
from flows.errors import InputError
from forecast import Settings

MODEL_SOURCE = """class Model:
    def fit(self, features, target):
        {statement}

    def predict(self, features):
        return 0 * features[:, 0]
"""


@pytest.fixture
def run_forecast(tmp_path):
    counts = np.random.default_rng(0).poisson(100 + 60 * np.sin(np.arange(300) * np.pi / 6))
    pd.DataFrame({"time": np.arange(300), "count": counts}).to_csv(tmp_path / "demand.csv", index=False)
    return lambda **keys: run_stage(
        "forecast", tmp_path / "out", demand=tmp_path / "demand.csv", context=12, horizon=4, **keys
    )


def test_selected_user_model_is_never_reused(run_forecast):
    losses = []
    for alpha in (1e9, 1):
        run = run_forecast(model="mine", user_models={"mine": Ridge(alpha)})
        assert (run.summary["chosen"], run.summary["model_reused"]) == ("mine", False)
        losses.append(run.table("scores.csv").set_index("model").loc["mine", "pinball"])
    assert losses[1] < losses[0] / 2


@pytest.mark.parametrize(("statement", "message"), [("pass", None), ("1 / 0", r"line 3.*user_models\.mine")])
def test_model_is_loaded_from_a_file(run_forecast, tmp_path, statement, message):
    (path := tmp_path / "model.py").write_text(MODEL_SOURCE.format(statement=statement))
    keys = {"model": "last-value", "user_models": {"mine": f"{path}:Model"}, "quantiles": [0.99]}
    if message:
        with pytest.raises(InputError, match=message):
            run_forecast(**keys)
        return
    run = run_forecast(**keys)
    assert "mine" in set(run.table("scores.csv")["model"])
    table = run.table("forecast.csv")
    assert list(table) == ["series", "model", "time", "p10", "p50", "p90", "p99"]
    assert (table["p99"] > table["p90"]).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"user_models": {"chosen": Ridge}}, "built-in name"),
        ({"user_models": {"mine": Ridge}, "model": "other"}, "one of .*mine"),
        ({"tft_hidden_size": 4}, "above tft_hidden_continuous_size"),
        ({"quantiles": [95]}, "0.001 to 0.999"),
    ],
)
def test_invalid_keys_are_rejected(run_forecast, keys, message):
    with pytest.raises(InputError, match=message):
        run_forecast(**keys)


def test_keys_reach_the_library_settings():
    config = ForecastSettings(demand="demand.csv", tft_hidden_size=32, tft_max_epochs=3, train_limit="5min")
    expected = Settings(12, 4, 1, train_limit_s=300, tft_hidden_size=32, tft_max_epochs=3)
    assert config.build_forecast_settings(12, 4, 1) == expected
