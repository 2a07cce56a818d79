"""Pinball loss and P90 coverage on the last 20% of each public trace, beside Chronos-Bolt and a moving average.

Chronos needs `pip install chronos-forecasting`; pass --no-chronos to skip it.
"""

import argparse
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.common import UnavailableError, measure_cpu_time
from benchmarks.forecast_traces import load_traces
from forecast import QUANTILES, Series, Settings, backtest, fit, scores
from forecast.scoring import build_backtest_table

CHRONOS_CONTEXT = 2048
WINDOW_SIZES = (1, 2, 3, 5, 10, 15, 20, 30, 45, 60, 90, 120, 240, 480)


@cache
def load_chronos_pipeline() -> Any:
    """Load the pretrained Chronos-Bolt model."""
    if not find_spec("chronos"):
        raise UnavailableError("Install Chronos: pip install chronos-forecasting")
    from chronos import BaseChronosPipeline

    return BaseChronosPipeline.from_pretrained("amazon/chronos-bolt-small")


def predict_chronos(series: Series, origins: np.ndarray, horizon: int) -> np.ndarray:
    """Return Chronos's forecasts, as origins x horizon x quantiles."""
    import torch

    pipeline = load_chronos_pipeline()
    contexts = [torch.tensor(series.values[max(0, origin - CHRONOS_CONTEXT) : origin]).float() for origin in origins]
    batches = (contexts[start : start + 32] for start in range(0, len(contexts), 32))
    return np.concatenate([pipeline.predict_quantiles(batch, horizon, list(QUANTILES))[0] for batch in batches])


def predict_moving_average(series: Series, origins: np.ndarray, horizon: int) -> np.ndarray:
    """Forecast with the best window's mean plus quantiles of its past errors. It shares no code with `forecast`."""
    values = pd.Series(series.values).ffill()
    past_origins = np.arange(max(WINDOW_SIZES), origins[0] - horizon, 7)
    actual = series.values[past_origins[:, None] + np.arange(horizon)]
    means = [values.rolling(window).mean().shift().to_numpy() for window in WINDOW_SIZES]
    mean = min(means, key=lambda mean: np.nanmean(np.abs(actual - mean[past_origins, None])))
    error_quantiles = np.nanquantile(actual - mean[past_origins, None], QUANTILES, axis=0).T
    return np.maximum(mean[origins, None, None] + error_quantiles, 0)


def load_or_predict_chronos(
    series: Series, origins: np.ndarray, horizon: int, cache_directory: Path | None
) -> np.ndarray:
    """Return Chronos's forecasts, cached in `cache_directory` if that is set."""
    if cache_directory is None:
        return predict_chronos(series, origins, horizon)
    path = cache_directory / f"chronos-{series.name}-{origins[0]}-{horizon}.npy"
    if not path.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        np.save(path, predict_chronos(series, origins, horizon))
    return np.load(path)


def score_trace(series: Series, options: argparse.Namespace) -> pd.DataFrame:
    """Train on the first 80% of `series`, and score every model and peer on the rest."""
    settings = Settings(seed=options.seed, train_limit_s=np.inf)  # a busy machine must not shorten training
    start = int(0.8 * len(series.values))
    cpu_s, forecaster = measure_cpu_time(fit, [series.before(start)], settings)
    print(f"{series.name}: fit in {cpu_s:.0f} CPU s, chose {forecaster.chosen(series.name)}")
    origins = np.arange(start, len(series.values), settings.horizon)
    peers = {"plain-moving-average": predict_moving_average(series, origins, settings.horizon)}
    if not options.no_chronos:
        peers["chronos"] = load_or_predict_chronos(series, origins, settings.horizon, options.cache)
    tables = [build_backtest_table(series, name, origins, quantiles) for name, quantiles in peers.items()]
    return scores(pd.concat([backtest(forecaster, [series], [start]), *tables]))


def print_results(results: pd.DataFrame) -> None:
    """Print the pinball loss, the gain over each peer and the coverage."""
    loss = results.pivot_table(index="series", columns="model", values="pinball", sort=False)
    print("\nPinball loss", loss.to_string(float_format="{:.4g}".format), sep="\n")
    peers = loss.columns.intersection(["chronos", "plain-moving-average", "moving-average"])
    gain = 100 * (1 - loss[peers].rdiv(loss["chosen"], axis=0))
    gain.loc["mean"] = gain.mean()
    print("\nChosen forecast: % below each peer", gain.round(1).to_string(), sep="\n")
    chosen = results[results["model"] == "chosen"].set_index("series")
    print("\nChosen forecast: coverage in %", (100 * chosen.filter(like="coverage")).round(1).to_string(), sep="\n")


def main() -> None:
    """Score the selected traces."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", help="names of the traces to run; all by default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-chronos", action="store_true")
    parser.add_argument("--cache", type=Path, help="a directory that caches Chronos's forecasts between runs")
    parser.add_argument("--tuning", action="store_true", help="drop the test window first; use this to try designs")
    options = parser.parse_args()
    traces = [series for series in load_traces() if series.name in options.traces or not options.traces]
    if options.tuning:
        traces = [series.before(int(0.8 * len(series.values))) for series in traces]
    print_results(pd.concat(score_trace(series, options) for series in traces))


if __name__ == "__main__":
    main()
