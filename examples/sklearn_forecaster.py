"""Compare two scikit-learn models with the built-in forecasters, on synthetic hourly demand."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

from forecast import QuantileRegressors, Settings, backtest, fit, scores

dates = pd.date_range("2027-03-01", periods=42 * 24, freq="h", tz="Europe/Berlin")
rate = 100 + 60 * np.sin(2 * np.pi * np.arange(len(dates)) / 24)
demand = pd.Series(np.random.default_rng(0).poisson(rate), dates, name="web")

quantile_trees = QuantileRegressors(
    lambda level: HistGradientBoostingRegressor(loss="quantile", quantile=level, max_iter=40, max_depth=4)
)
settings = Settings(
    context=24,
    horizon=4,
    user_models={"ridge": Ridge(alpha=10), "trees": quantile_trees},  # a point model and a quantile model
    model="ridge",  # "auto" blends the best of all models, and also trains the TFT
)
forecaster = fit(demand[demand.index < "2027-04-05"], settings)

print(forecaster)
print(scores(backtest(forecaster, demand, "2027-04-05")).round(2).to_string())
print(forecaster.predict(demand).to_string())
