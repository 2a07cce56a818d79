"""Windows of the public demand traces, as inputs of the predictive scaler."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from benchmarks.common import get_shared_path
from benchmarks.forecast_traces import load_traces
from forecast import Series, Settings, fit
from optim.fleet.forecasts import Forecasts
from simcore.arrays import Floats
from simcore.arrivals import Workload, whole_jobs
from simcore.fleet.pool import Pool
from simcore.hardware import ServerType
from simcore.jobs import Job, Role

SERVER = ServerType.model_validate(
    {
        "cores": 16,
        "idle_w": 120,
        "peak_w": 400,
        "sleep": [{"name": "off", "power_w": 10, "enter_s": 30, "wake_s": 180}],
    }
)
POOL = Pool(servers=(SERVER,) * 40, job=Job(roles={"web": Role(run_s=2.0)}))
PEAK_UTILIZATION = 0.65  # of the whole pool, at the 99.9th percentile of a window's steps
WARM_UP_S = 600
# For each trace: the window's length in seconds, the replanning interval in seconds, and the windows' end times.
# An end time is a date, or a fraction of the trace. The scaler's constants were chosen on the "development" windows.
WINDOWS: dict[str, tuple[int, int, dict[str, list[str | float]]]] = {
    "worldcup": (
        21_600,
        3600,
        {
            "development": [
                *("1998-06-11 20:00", "1998-06-15 18:00", "1998-06-19 22:00", "1998-06-22 22:00"),
                *("1998-06-24 18:00", "1998-06-26 10:00", "1998-05-20 15:00", "1998-07-03 18:00"),
                *("1998-06-12 18:00", "1998-06-17 22:00", "1998-06-23 18:00", "1998-06-25 12:00"),
                *("1998-06-29 22:00", "1998-07-07 23:00"),
            ],
            "test": [
                "1998-06-16 22:00",
                "1998-06-18 18:00",
                "1998-06-26 22:00",
                "1998-06-28 12:00",
                "1998-07-08 23:00",
            ],
        },
    ),
    "twitter": (10_800, 900, {"development": [0.3, 0.55, 0.8], "test": [0.43, 0.68, 1.0]}),
    "marenostrum": (21_600, 3600, {"development": [0.3, 0.5, 0.7], "test": [0.6, 0.8, 1.0]}),
    "google": (21_600, 3600, {"development": [0.3, 0.5, 0.7], "test": [0.6, 0.8, 1.0]}),
    "azure": (1200, 300, {"development": [0.66], "test": [0.99]}),
    "mooncake": (1200, 300, {"development": [0.66], "test": [0.99]}),
}


@dataclass(frozen=True)
class Case:
    """A window of a trace, with its history and the forecasts of a model that was trained on that history."""

    name: str
    workload: Workload
    history: Floats
    forecasts: Forecasts


def build_case(name: str, series: Series, stop: int, window_s: float, replanning_s: float) -> Case:
    """Build the case whose window ends before step `stop` of `series`, scaled to `PEAK_UTILIZATION` of `POOL`."""
    window_steps, warm_up, spacing = (round(s / series.step_s) for s in (window_s, WARM_UP_S, replanning_s))
    start = stop - window_steps
    values = pd.Series(series.values[:stop]).ffill().to_numpy()
    peak_count = PEAK_UTILIZATION * POOL.capacity_per_s(len(POOL.servers)) * series.step_s
    values = values * peak_count / np.quantile(values[start:], 0.999)
    first_origin = start - spacing * -(-warm_up // spacing)
    horizon = spacing + round(240 / series.step_s)
    settings = Settings(horizon=horizon, model="linear" if first_origin > 5 * horizon else "moving-average")
    forecaster = fit([replace(series, values=values[:first_origin])], settings)
    origins = np.arange(start - 24 * spacing, stop + 1, spacing)
    origins = origins[origins > 0]
    forecasts = Forecasts(
        (origins - start) * series.step_s, forecaster.predict(replace(series, values=values), origins)
    )
    workload = Workload(whole_jobs(values[None, start - warm_up :]), series.step_s, warm_up)
    return Case(name, workload, values[: start - warm_up], forecasts)


def iter_cases(split: str, trace_names: list[str]) -> Iterator[Case]:
    """Yield the windows of `split`, "development" or "test", for each trace in `trace_names`."""
    google = pd.read_csv(get_shared_path("data", "demand", "google2019_usage_month.csv.gz"))["avg_cpu"]
    traces = {series.name: series for series in [*load_traces(), Series("google", google.to_numpy(float), 300)]}
    for name in trace_names:
        series, (window_s, replanning_s, ends) = traces[name], WINDOWS[name]
        for end in ends[split]:
            if isinstance(end, str):
                stop = round((pd.Timestamp(end).timestamp() - (series.clock_s or 0)) / series.step_s)
            else:
                stop = round(end * len(series.values))
            yield build_case(f"{name} to {end}", series, stop, window_s, replanning_s)
