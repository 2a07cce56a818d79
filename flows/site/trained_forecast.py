"""Forecasts the site's load, solar power and carbon intensity with trained models, for the battery's planner."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

import forecast
from flows.covariates import Grid, load_covariates
from flows.errors import wrap_setting_errors
from flows.site.inputs import PowerInputs
from flows.training import ModelSettings
from forecast import Forecaster, ForecastError, Series
from forecast.day_ahead import forecast_day_ahead
from joulery_values.units import DAY_S
from simcore.arrays import Floats

MIN_HISTORY_S = 7 * DAY_S
RETRAIN_INTERVAL_S = 7 * DAY_S
_CONTEXT_S = 2 * DAY_S
_UPPER_LEVEL = 0.95


class TrainedForecast:
    """The rolling forecast of one series. Its model is trained on the past of an origin, again every week."""

    def __init__(
        self, config: ModelSettings, settings: forecast.Settings, build_series: Callable[[Floats, float], Series]
    ) -> None:
        self._config, self._settings, self._build_series = config, settings, build_series
        self._forecaster: Forecaster | None = None
        self._trained_at_s = -math.inf

    def __call__(self, past: Floats, time_s: float) -> tuple[Floats, Floats]:
        """Return the mean and the 95% quantile of the sample paths that follow `past`, which ends at `time_s`.

        A constant series, or one shorter than `MIN_HISTORY_S`, gets `forecast_day_ahead`.
        """
        series = self._build_series(past, time_s)
        if len(past) * series.step_s < MIN_HISTORY_S or np.ptp(past) <= 1e-9 * past.max():
            return forecast_day_ahead(past, series.step_s, self._settings.horizon)
        with wrap_setting_errors("power.forecast", ForecastError):
            if self._forecaster is None or not 0 <= time_s - self._trained_at_s < RETRAIN_INTERVAL_S:
                is_warm_start = self._config.warm_start and self._trained_at_s < time_s
                previous = self._forecaster if is_warm_start else None
                self._forecaster, self._trained_at_s = forecast.fit([series], self._settings, None, previous), time_s
            paths = self._forecaster.sample_paths(series, len(past))
        return paths.mean(axis=0), np.quantile(paths, _UPPER_LEVEL, axis=0)


def build_trained_forecasts(
    inputs: PowerInputs, origin_s: float, end_s: float, horizon_steps: int
) -> dict[str, TrainedForecast]:
    """Return a forecast for "load", "solar" and "carbon", or none without `[power.forecast]`.

    Args:
        inputs: The site's inputs.
        origin_s: The site's time from which the forecasts' `time_s` counts.
        end_s: The site's time of the last forecast origin.
        horizon_steps: The length of each forecast, in steps of `replan_every`.
    """
    if not (config := inputs.settings.forecast):
        return {}
    step_s, clock = inputs.settings.replan_every, inputs.timeline.clock
    settings = config.build_forecast_settings(round(_CONTEXT_S / step_s), horizon_steps, 0)

    @cache
    def load_grid(phase_s: float) -> tuple[Grid, dict[str, Floats], dict[str, Floats]]:
        """The origins in the window and the one at its end need not share a grid."""
        history_steps = max(math.floor((end_s - origin_s - phase_s) / step_s + 1e-6), 0)
        grid = Grid(clock, inputs.timeline.origin_s + origin_s + phase_s, step_s, history_steps, horizon_steps)
        return grid, *load_covariates(config, grid, inputs.settings)[:2]

    def build_series(past: Floats, time_s: float) -> Series:
        grid, known, observed = load_grid(round(time_s % step_s, 3) % step_s)
        stop = math.floor(time_s / step_s + 1e-6)
        start = stop - len(past)
        clock_s = (
            grid.start_s + start * step_s + (clock.offset_s or 0) if clock.is_dated else time_s - len(past) * step_s
        )
        return Series(
            "site",
            past,
            step_s,
            clock_s,
            known={name: values[start : stop + horizon_steps] for name, values in known.items()},
            observed={name: values[start:stop] for name, values in observed.items()},
        )

    return {name: TrainedForecast(config, settings, build_series) for name in ("load", "solar", "carbon")}
