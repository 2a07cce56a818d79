"""The interfaces of the models that a user supplies in `Settings.user_models`."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from forecast.series import Floats


class Regressor(Protocol):
    """A model of point forecasts, such as any scikit-learn regressor. Its held-out errors give the quantiles.

    A row is one origin and one lead. Its features are finite, and depend only on the data before the origin and on
    known covariates. Column 0 is the lead as a fraction of the horizon. The target is the demand at that lead, minus
    the moving average at the origin, divided by the recent variability.
    """

    def fit(self, features: Floats, target: Floats, /) -> object:
        """Train on `features` of shape (rows, features) and `target` of shape (rows,)."""

    def predict(self, features: Floats, /) -> ArrayLike:
        """Return the target of each row, of shape (rows,). Each must depend only on its own row."""


class QuantileModel(Protocol):
    """A model that forecasts quantiles itself, from the same rows as a `Regressor`."""

    def fit_quantiles(self, features: Floats, target: Floats, levels: Sequence[float], /) -> object:
        """Train on `features` of shape (rows, features) and `target` of shape (rows,), for the ascending `levels`."""

    def predict_quantiles(self, features: Floats, /) -> ArrayLike:
        """Return the quantiles of the target, of shape (rows, levels). Each must depend only on its own row."""


type UserModel = Regressor | QuantileModel | Callable[[], Regressor | QuantileModel]


def is_model_instance(value: object) -> bool:
    """Return whether `value` is an instance with the methods of `Regressor` or of `QuantileModel`."""
    return not isinstance(value, type) and any(
        hasattr(value, f"fit{suffix}") and hasattr(value, f"predict{suffix}") for suffix in ("", "_quantiles")
    )


class QuantileRegressors:
    """A `QuantileModel` that consists of one regressor for each quantile level.

    Args:
        make_regressor: Returns an untrained regressor for a level, such as
            `lambda level: HistGradientBoostingRegressor(loss="quantile", quantile=level)`.
    """

    def __init__(self, make_regressor: Callable[[float], Regressor]) -> None:
        self._make_regressor = make_regressor
        self._regressors: list[Regressor] = []

    def fit_quantiles(self, features: Floats, target: Floats, levels: Sequence[float]) -> None:
        """Train a new regressor for each of `levels`."""
        self._regressors = [self._make_regressor(level) for level in levels]
        for regressor in self._regressors:
            regressor.fit(features, target)

    def predict_quantiles(self, features: Floats) -> Floats:
        """Return the prediction of each regressor, of shape (rows, levels)."""
        return np.column_stack([regressor.predict(features) for regressor in self._regressors])
