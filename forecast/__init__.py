"""Demand forecasts as calibrated quantiles. PyTorch and scikit-learn are imported only when a model needs them."""

from forecast.fitting import fit
from forecast.forecaster import Attention, Forecaster
from forecast.regressors import QuantileModel, QuantileRegressors, Regressor
from forecast.scoring import backtest, scores
from forecast.series import ForecastError, Series
from forecast.settings import MODELS, OPTIONAL_MODELS, QUANTILES, Progress, Settings

__all__ = [
    "MODELS",
    "OPTIONAL_MODELS",
    "QUANTILES",
    "Attention",
    "ForecastError",
    "Forecaster",
    "Progress",
    "QuantileModel",
    "QuantileRegressors",
    "Regressor",
    "Series",
    "Settings",
    "backtest",
    "fit",
    "scores",
]
