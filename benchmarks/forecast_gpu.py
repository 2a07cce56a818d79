"""The TFT's training time on a GPU and on its host's CPU, for synthetic series: python -m benchmarks.forecast_gpu"""

import argparse
import math
import time
import warnings
from unittest.mock import patch

import numpy as np
import torch
from scipy.signal import lfilter

from benchmarks.common import UnavailableError, format_table_header, format_table_row
from forecast import Series, Settings, fit, fitting
from forecast.history import History
from forecast.models.tft import Tft
from forecast.models.tft_training import train_tft
from forecast.pinball import compute_mean_pinball_loss
from forecast.windows import Examples, concatenate_examples

STEPS_PER_DAY = 96
SETTINGS = Settings(horizon=STEPS_PER_DAY, train_limit_s=math.inf)


def generate_series(series_count: int) -> list[Series]:
    """Generate four weeks of synthetic load for each series: a daily cycle, a weekend dip and autoregressive noise."""
    rng, days = np.random.default_rng(0), np.arange(28 * STEPS_PER_DAY) / STEPS_PER_DAY
    series = []
    for index in range(series_count):
        daily = rng.uniform(5, 30) * np.sin(2 * np.pi * (days + rng.random()))
        noise = lfilter([1], [1, -rng.uniform(0.8, 0.99)], rng.normal(0, 2, len(days)))
        values = 200 + daily - rng.uniform(0, 20) * (days % 7 >= 5) + noise
        series.append(Series(f"synthetic-{index}", values, 900, clock_s=0))
    return series


def make_datasets(series: list[Series]) -> tuple[Examples, Examples]:
    """Make a training set and a validation set of the sizes that `fit` uses."""
    histories = [History(single_series, SETTINGS) for single_series in series]
    training_count, validation_count = (
        fitting._count_origins_per_series(steps, len(series), SETTINGS)
        for steps in (fitting.TRAINING_STEPS, fitting.VALIDATION_STEPS)
    )
    return (
        concatenate_examples([history.make_training_examples(training_count) for history in histories]),
        concatenate_examples([history.make_validation_examples(validation_count) for history in histories]),
    )


def measure_training(training: Examples, validation: Examples, use_gpu: bool) -> list[str]:
    """Train on one device, and return the wall time, the step count, and the loss of the model restored on the CPU."""
    completed_steps: list[int] = []
    with patch("torch.cuda.is_available", return_value=use_gpu):
        started_s = time.perf_counter()
        tft, _ = train_tft(
            training,
            validation,
            SETTINGS,
            math.inf,
            lambda _, step, __: completed_steps.append(step),
            is_day_ahead=True,
        )
        wall_s = time.perf_counter() - started_s
    with patch("torch.cuda.is_available", return_value=False):
        quantiles = Tft(SETTINGS, **tft.export_arrays()).predict(validation.windows)
    return [f"{wall_s:.2f}", str(completed_steps[-2]), f"{compute_mean_pinball_loss(validation.target, quantiles):.4f}"]


def main() -> None:
    """Print the TFT's training time on each device, and optionally the time of the whole fit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series-count", type=int, default=100)
    parser.add_argument("--whole-fit", action="store_true", help="also time `fit`, whose other models use the CPU")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise UnavailableError("This benchmark requires a CUDA device and a CUDA build of PyTorch.")
    warnings.filterwarnings("error", "RNN module weights")
    series = generate_series(options.series_count)
    training, validation = make_datasets(series)
    gpu_name = torch.cuda.get_device_name()
    print(format_table_header("Device", "Wall s", "Steps", "Normalized validation loss"))
    for name, use_gpu in [(f"{gpu_name}, with CUDA start-up", True), (gpu_name, True), ("CPU", False)]:
        print(format_table_row([name, *measure_training(training, validation, use_gpu)]), flush=True)
    for use_gpu in (True, False) if options.whole_fit else ():
        with patch("torch.cuda.is_available", return_value=use_gpu):
            started_s = time.perf_counter()
            fit(series, SETTINGS)
        print(f"Whole fit, TFT on the {'GPU' if use_gpu else 'CPU'}: {time.perf_counter() - started_s:.1f} s")


if __name__ == "__main__":
    main()
