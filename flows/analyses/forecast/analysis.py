"""The forecast analysis: the next horizon of each series, and a backtest of every model."""

import numpy as np
import pandas as pd

import forecast
from flows.analyses.base import AnalysisType
from flows.analyses.forecast.config import ForecastSettings
from flows.analyses.forecast.inputs import ForecastInputs, ForecastTraces
from flows.analyses.forecast.report import build_section
from flows.analyses.forecast.result import ForecastMetrics, ForecastResult
from flows.analyses.forecast.tables import build_chart_data, predict_horizon, run_backtest
from flows.ingest.formats.demand import read_demand
from flows.sections import MODEL_FILE, Context
from flows.training import load_or_train_model

_MAX_CHARTED_SERIES = 4


class ForecastAnalysis(AnalysisType[ForecastSettings, ForecastTraces, ForecastInputs, ForecastResult]):
    """`joulery forecast`."""

    config_type = ForecastSettings
    title = "Demand forecast"
    output_files = ("forecast.csv", "backtest.csv", "scores.csv", MODEL_FILE)

    build_section = staticmethod(build_section)

    def read_traces(self, config: ForecastSettings) -> ForecastTraces:
        """Parse the trace and its covariates."""
        return ForecastTraces(demand=config.attach_covariates(read_demand(config), config, config.demand))

    def load_inputs(self, config: ForecastSettings, traces: ForecastTraces) -> ForecastInputs:
        """Validate `model_file`, and convert durations to steps."""
        config.check_model_file()
        return ForecastInputs(config.resolve_durations(traces.demand.step_s), traces.demand)

    def run_analysis(self, inputs: ForecastInputs, context: Context) -> ForecastResult:
        """Train on the steps before the test window, backtest on that window, and forecast the next horizon."""
        demand, all_series = inputs.demand, inputs.demand.build_series()
        history = [series.before(inputs.test_start) for series in all_series]
        trained = load_or_train_model(history, inputs.settings, context)
        forecaster = trained.forecaster
        backtest = run_backtest(forecaster, all_series, inputs.test_start)
        chosen = {name: forecaster.chosen(name) for name in demand.values}
        predictions = pd.concat(predict_horizon(forecaster, series) for series in all_series)
        scores = forecast.scores(backtest)
        largest_series = sorted(all_series, key=lambda series: -np.nansum(abs(series.values)))[:_MAX_CHARTED_SERIES]
        return ForecastResult(
            metrics=ForecastMetrics(
                chosen=next(iter(chosen.values())) if len(set(chosen.values())) == 1 else "chosen for each series",
                chosen_by_series=chosen,
                peak_p90_by_series={
                    series.name: forecaster.predict_peak(series, [demand.step_count], 0.9).item()
                    for series in all_series
                },
                aggregation="mean" if demand.is_gauge else "sum",
                step_s=demand.step_s,
                test_start=demand.format_step_times(inputs.test_start).item(),
                model_reused=trained.is_reused,
                scores=scores.to_dict("records"),
            ),
            tables={
                "forecast.csv": predictions.assign(time=demand.format_step_times(predictions["time"])),
                "backtest.csv": backtest.assign(
                    origin=demand.format_step_times(backtest["origin"]), time=demand.format_step_times(backtest["time"])
                ),
                "scores.csv": scores,
            },
            model=forecaster.to_bytes(),
            horizon_s=forecaster.settings.horizon * demand.step_s,
            chart_data=[build_chart_data(forecaster, series, backtest, predictions) for series in largest_series],
            notes=[*demand.notes, *trained.notes],  # last, because each use of the forecaster may add a note
        )
