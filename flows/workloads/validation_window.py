"""The validation window of a demand trace, and its forecast. The services and the DDC share both."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from pydantic import BaseModel

from flows.errors import SettingError
from flows.formatting import format_duration
from flows.ingest.formats.demand_grid import Demand
from flows.records import Record
from flows.sections import Context
from flows.training import TrainedModel, TrainingSettings, load_or_train_model
from flows.workloads.base import LoadForecast, SimulationWindow, SiteContext, WorkloadResult, WorkloadType
from flows.workloads.exports import TEXTFILE
from flows.workloads.upper_demand import UpperDemand, forecast_upper_demand
from simcore.arrays import Floats, Ints

ENERGY_BASIS = "IT energy without PUE, idle hardware included"


@dataclass(frozen=True)
class DemandInputs[Settings: TrainingSettings]:
    """The inputs that every workload with a demand trace has.

    Attributes:
        settings: The keys of the section.
        demand: The demand in each step, which forecast.csv predicts.
        start_step: The first step of the validation window.
        floor_w: The IT power that the hardware draws with no work.
    """

    settings: Settings
    demand: Demand
    start_step: int
    floor_w: float

    def load_or_train_model(self, context: Context) -> TrainedModel:
        """Return a model of the demand that precedes the validation window."""
        history = [series.before(self.start_step) for series in self.demand.build_series()]
        return load_or_train_model(history, self.settings, context)


class DemandForecast(LoadForecast):
    """A forecast of a demand trace.

    Attributes:
        chosen_models: The model or blend that forecasts each series.
        is_model_reused: Whether the model is a saved one.
        notes: The notes on training and forecasting.
        upper: The upper forecast, in a site with `[power]`. Its reserve depends on the plan, and is in the result.
    """

    chosen_models: dict[str, str]
    is_model_reused: bool
    notes: list[str]
    upper: UpperDemand | None


class DemandWorkload[
    Config: BaseModel,
    Traces: Record,
    Inputs: DemandInputs,
    Forecast: DemandForecast,
    Plan,
    Simulations,
    Result: WorkloadResult,
](WorkloadType[Config, Traces, Inputs, Forecast, Plan, Simulations, Result]):
    """A workload that serves a demand trace, and therefore cannot wait."""

    is_flexible = False
    export_files: ClassVar[Sequence[str]] = (TEXTFILE,)

    def get_window(self, inputs: Inputs) -> SimulationWindow:
        """Return the validation window, from `start_step` to the end of the demand."""
        demand, start_step = inputs.demand, inputs.start_step
        return SimulationWindow(
            demand.clock,
            demand.start_s + start_step * demand.step_s,
            (demand.step_count - start_step) * demand.step_s,
            inputs.floor_w,
        )

    def get_demand(self, inputs: Inputs) -> Demand:
        """Return the demand that forecast.csv predicts."""
        return inputs.demand


def build_forecast_fields(
    inputs: DemandInputs, trained: TrainedModel, site: SiteContext | None, job_steps: Ints | None = None
) -> dict[str, Any]:
    """Return the fields of a `DemandForecast`. For `site` and `job_steps`, see `forecast_upper_demand`."""
    demand, forecaster = inputs.demand, trained.forecaster
    return {
        "model": forecaster.to_bytes(),
        "chosen_models": {name: forecaster.chosen(name) for name in demand.values},
        "is_model_reused": trained.is_reused,
        "notes": trained.notes,  # before the upper forecast, whose predictions may add notes
        "upper": forecast_upper_demand(demand, forecaster, inputs.start_step, site, job_steps) if site else None,
    }


def find_start_step(demand: Demand, validate_last_s: float | None, default_step_count: int) -> int:
    """Return the first step of the window, which spans `validate_last_s` or else `default_step_count` steps.

    Raises:
        SettingError: If fewer than two steps precede the window.
    """
    step_count = default_step_count if validate_last_s is None else round(validate_last_s / demand.step_s)
    if (start_step := demand.step_count - max(step_count, 1)) < 2:
        raise SettingError(
            f"a window of {format_duration(max(step_count, 1) * demand.step_s)} leaves no training data in a trace of "
            f"{format_duration(demand.step_count * demand.step_s)}. Shorten it, or give a longer trace.",
            setting="validate_last",
        )
    return start_step


def build_forecast_table(demand: Demand, start_step: int, quantiles_per_s: Floats) -> pd.DataFrame:
    """Build forecast.csv. Its column `actual` is empty after the end of `demand`.

    Args:
        demand: The observed demand.
        start_step: The first forecast step.
        quantiles_per_s: The forecast rates, as series x steps x (P10, P50, P90).
    """
    times, tables = demand.format_step_times(start_step + np.arange(quantiles_per_s.shape[1])), []
    for (name, values), (p10, p50, p90) in zip(demand.values.items(), quantiles_per_s.transpose(0, 2, 1), strict=True):
        actual = np.r_[
            values[start_step:] / demand.step_s, np.full(start_step + len(times) - demand.step_count, np.nan)
        ]
        tables.append(
            pd.DataFrame({"service": name, "time": times, "actual": actual, "p10": p10, "p50": p50, "p90": p90})
        )
    return pd.concat(tables)
