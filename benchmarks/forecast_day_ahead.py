"""Day-ahead pinball loss, P90 coverage and run time on the last 20% of each long public series, beside Chronos-2.

Chronos-2 needs the extra `pretrained`. It runs through its own pipeline, with its full context, at the same origins.
"""

import argparse
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.common import UnavailableError, format_table_header, format_table_row, measure_cpu_time
from benchmarks.forecast_traces import load_day_ahead_traces
from forecast import QUANTILES, Forecaster, Series, Settings, fit
from forecast.grid import get_actuals
from forecast.pinball import compute_mean_pinball_loss

PEER = "amazon/chronos-2"
HORIZON = 96
SETTINGS = Settings(horizon=HORIZON, train_limit_s=np.inf)  # a busy machine must not shorten training
DEVELOPMENT_NAMES = ("pdu7", "marenostrum")  # the series on whose test sets constants were chosen
MIN_ORIGIN_STRIDE = 25
MAX_ORIGIN_COUNT = 30


@cache
def load_peer_pipeline() -> Any:
    """Load Chronos-2."""
    if not find_spec("chronos"):
        raise UnavailableError("Install Chronos: pip install '.[pretrained]'")
    from chronos import Chronos2Pipeline

    return Chronos2Pipeline.from_pretrained(PEER)


def select_origins(series: Series) -> np.ndarray:
    """Return the origins in the last 20%. Their stride is odd, so that they fall at different times of day."""
    start, last = int(0.8 * len(series.values)), len(series.values) - HORIZON
    return np.arange(start, last + 1, max(MIN_ORIGIN_STRIDE, (last - start) // MAX_ORIGIN_COUNT | 1))


def predict_peer(series: Series, origins: np.ndarray) -> np.ndarray:
    """Return Chronos-2's forecasts, as origins x horizon x quantiles."""
    contexts = [series.values[:origin].copy() for origin in origins]
    return np.concatenate(load_peer_pipeline().predict_quantiles(contexts, HORIZON, list(QUANTILES), batch_size=4)[0])


def load_or_predict_peer(series: Series, origins: np.ndarray, cache_directory: Path | None) -> np.ndarray:
    """Return Chronos-2's forecasts, cached in `cache_directory` if that is set."""
    if cache_directory is None:
        return predict_peer(series, origins)
    path = cache_directory / f"chronos2-{series.name}-{origins[0]}-{len(origins)}.npy"
    if not path.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        np.save(path, predict_peer(series, origins))
    return np.load(path)


def score_series(series: Series, options: argparse.Namespace) -> pd.DataFrame:
    """Fit on the first 80% of `series`, and return each forecast's loss and P90 coverage, overall and by quarter."""
    origins, settings = select_origins(series), replace(SETTINGS, seed=options.seed)
    training = [series.before(origins[0])]
    forecasts = {"Chronos-2": load_or_predict_peer(series, origins, options.cache)}
    cpu_s, forecaster = measure_cpu_time(fit, training, replace(settings, pretrained=options.pretrained))
    print(f"{series.name}: fit in {cpu_s:.0f} CPU s, chose {forecaster.chosen(series.name)}", flush=True)
    forecasts["chosen"] = forecaster.predict(series, origins)
    forecasts |= {model: forecaster.predict(series, origins, model) for model in forecaster.list_models(series.name)}
    actual = get_actuals(series.values, origins, HORIZON)
    rows = []
    for model, quantiles in forecasts.items():
        coverages = np.nanmean(
            np.where(np.isnan(actual), np.nan, actual <= quantiles[..., -1]).reshape(-1, 4, HORIZON // 4), (0, 2)
        )
        loss = compute_mean_pinball_loss(actual, quantiles)
        rows.append((series.name, model, loss, 100 * coverages.mean(), *100 * coverages))
    return pd.DataFrame(rows, columns=["series", "model", "loss", "P90", "Q1", "Q2", "Q3", "Q4"])


def print_results(results: pd.DataFrame) -> None:
    """Print each model's loss as a ratio to Chronos-2's, and the coverage of the chosen forecast and of Chronos-2."""
    losses = results.pivot_table(index="model", columns="series", values="loss", sort=False)
    ratios = losses / losses.loc["Chronos-2"]
    log_ratios = np.log(ratios)
    ratios["all"] = np.exp(log_ratios.mean(axis=1))
    ratios["reported"] = np.exp(log_ratios.drop(columns=list(DEVELOPMENT_NAMES), errors="ignore").mean(axis=1))
    print("\nChronos-2's loss", losses.loc["Chronos-2"].to_string(float_format="{:.4g}".format), sep="\n")
    print(f"\nLoss / Chronos-2's, with geometric means\n{format_table_header('Model', *ratios.columns)}")
    for model, row in ratios.iterrows():
        print(format_table_row([model, *map("{:.3f}".format, row)]))
    for model in ("chosen", "Chronos-2"):
        coverages = results[results["model"] == model].set_index("series").drop(columns=["model", "loss"])
        coverages.loc["mean"] = coverages.mean()
        print(f"\n{model}: P90 coverage in %, overall and by quarter", coverages.round(1).to_string(), sep="\n")


def rerun_forecast(saved: bytes, series: Series) -> np.ndarray:
    """Do the work of a scheduled run that reuses its models: load them, check for drift, and forecast."""
    forecaster = Forecaster.from_bytes(saved)
    if reason := forecaster.retrain_reason([series], SETTINGS):
        raise SystemExit(f"The rerun would retrain: {reason}")
    return forecaster.predict(series, [len(series.values)])


def print_times(series: Series) -> None:
    """Print the CPU time of a first fit on four weeks, and of a rerun a day later beside Chronos-2's forecast."""
    fit_s, forecaster = measure_cpu_time(fit, [series.before(28 * HORIZON)], SETTINGS)
    saved, later = forecaster.to_bytes(), series.before(29 * HORIZON)
    load_peer_pipeline()
    origins = np.array([len(later.values)])
    rounds = [
        (measure_cpu_time(rerun_forecast, saved, later)[0], measure_cpu_time(predict_peer, later, origins)[0])
        for _ in range(5)
    ]
    rerun_s, peer_s = np.median(rounds, axis=0)
    print(f"{series.name}: first fit on four weeks in {fit_s:.1f} CPU s, chose {forecaster.chosen(series.name)}")
    print(f"Rerun {rerun_s:.3f} CPU s, Chronos-2's forecast {peer_s:.3f} CPU s: {peer_s / rerun_s:.1f} times as fast")


def main() -> None:
    """Score or time the selected series."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="names of the series to run; all by default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pretrained", nargs="?", const=PEER, help=f"add a pretrained candidate; {PEER} by default")
    parser.add_argument("--cache", type=Path, help="a directory that caches Chronos-2's forecasts between runs")
    parser.add_argument("--time", action="store_true", help="time a first fit and a rerun on the first series instead")
    options = parser.parse_args()
    traces = [series for series in load_day_ahead_traces() if series.name in options.names or not options.names]
    if not traces:
        parser.error(f"there is no series {options.names[0]!r}")
    if options.time:
        print_times(traces[0])
    else:
        print_results(pd.concat(score_series(series, options) for series in traces))


if __name__ == "__main__":
    main()
