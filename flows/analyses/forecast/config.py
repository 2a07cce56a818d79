"""The options of `joulery forecast`."""

from dataclasses import replace

from pydantic import field_validator

import forecast
from flows.ingest.formats.demand_columns import Trace
from flows.training import TrainingSettings


class ForecastSettings(Trace, TrainingSettings):
    """A demand trace, and the settings of the model that forecasts it."""

    accepts_gauges = True

    quantiles: tuple[float, ...] = forecast.QUANTILES

    @field_validator("quantiles")
    @classmethod
    def _add_standard_levels(cls, levels: tuple[float, ...]) -> tuple[float, ...]:
        """Sort the levels, and add P10, P50 and P90, which the report uses."""
        all_levels = sorted({round(level, 6) for level in (*levels, *forecast.QUANTILES)})
        return tuple(forecast.Settings(quantiles=all_levels).quantiles)

    def build_forecast_settings(self, context: int, horizon: int, seed: int) -> forecast.Settings:
        """Return the forecaster's settings, with `quantiles`."""
        return replace(super().build_forecast_settings(context, horizon, seed), quantiles=self.quantiles)
