"""Training throughput and one-window latency of the TFT, beside stock pytorch-forecasting.

Both sides run the same network on the same windows, with one batch size, on one thread. Times are CPU times.
"""

import logging
import warnings
from collections.abc import Callable
from itertools import chain

import numpy as np
import pandas as pd
import torch
from lightning import Trainer as LightningTrainer
from pytorch_forecasting import QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet

from benchmarks.common import measure_cpu_time
from benchmarks.forecast_traces import load_traces
from forecast import Settings, fit
from forecast.fitted import FittedSeries
from forecast.history import History
from forecast.models.tft import Batch, Tft, find_used_inputs
from forecast.models.tft_training import Trainer

STEPS = 20
ROUNDS = 5
QUIET_TRAINER_OPTIONS = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
}


def build_stock_dataset(tft: Tft, batch: Batch) -> TimeSeriesDataSet:
    """Convert the scaled windows of `batch` to a long table with one group for each window."""
    window_count, past, future = len(batch.past), batch.past.shape[1], batch.future.shape[1]
    blocks = (
        np.repeat(batch.static.cpu().numpy()[:, None], past + future, axis=1),
        np.pad(batch.past.cpu(), ((0, 0), (0, future), (0, 0))),
        np.pad(batch.future.cpu(), ((0, 0), (past, 0), (0, 0))),
    )
    names = list(chain(*tft.variables))
    table = pd.DataFrame(np.concatenate(blocks, axis=-1).reshape(-1, len(names)), columns=names)
    window, step = np.divmod(np.arange(window_count * (past + future)), past + future)
    return TimeSeriesDataSet(
        table.assign(window=window, step=step, target=table["demand"]),
        time_idx="step",
        target="target",
        group_ids=["window"],
        max_encoder_length=past,
        max_prediction_length=future,
        static_reals=list(tft.variables[0]),
        time_varying_unknown_reals=list(tft.variables[1]),
        time_varying_known_reals=list(tft.variables[2]),
        target_normalizer=None,
        scalers=dict.fromkeys(names),
    )


def build_stock_network(tft: Tft, dataset: TimeSeriesDataSet) -> TemporalFusionTransformer:
    """Build a network with the weights of `tft` that reads the columns of `dataset`."""
    output_size, (static, past, future) = tft.network.output_layer.out_features, tft.variables
    network = TemporalFusionTransformer(
        hidden_size=Settings.tft_hidden_size,
        hidden_continuous_size=Settings.tft_hidden_continuous_size,
        attention_head_size=Settings.tft_attention_heads,
        dropout=0.0,
        output_size=output_size,
        static_reals=list(static),
        time_varying_reals_encoder=list(past),
        time_varying_reals_decoder=list(future),
        x_reals=dataset.reals,
        dataset_parameters=dataset.get_parameters(),
        output_transformer=dataset.target_normalizer,
        loss=QuantileLoss(np.linspace(0.1, 0.9, output_size).tolist()),
        logging_metrics=torch.nn.ModuleList(),
    )
    network.load_state_dict(tft.network.state_dict())
    return network


def measure_median_cpu_s(*tasks: Callable[[], object], rounds: int) -> np.ndarray:
    """Return each task's median CPU seconds, after a warm-up round. Interleaving evens out the machine's load."""
    seconds = np.empty((rounds + 1, len(tasks)))
    for index in np.ndindex(seconds.shape):
        seconds[index], _ = measure_cpu_time(tasks[index[1]])
    return np.median(seconds[1:], axis=0)


def print_latency(fitted: FittedSeries, history: History, tft: Tft) -> None:
    """Print the time to predict one window."""
    series, origin = history.series, np.array([len(history.series.values)])
    windows = history.make_validation_examples(1).windows
    window = build_stock_dataset(tft, tft.make_batch(windows))
    network = build_stock_network(tft, window)
    stock, *ours = measure_median_cpu_s(
        lambda: network.predict(window, mode="quantiles", trainer_kwargs=dict(QUIET_TRAINER_OPTIONS)),
        lambda: windows.denormalize_quantiles(tft.predict(windows)),
        lambda: fitted.predict_uncalibrated(series, origin, {"tft": 1.0}),
        lambda: fitted.predict(series, origin, {"tft": 1.0}),
        rounds=10 * ROUNDS,
    )
    print(f"One window, stock predict() on a ready dataset: {1000 * stock:.1f} ms")
    for name, seconds in zip(("on a ready window", "from the raw series", "with calibration"), ours, strict=True):
        print(f"One window, Joulery {name}: {1000 * seconds:.1f} ms, {stock / seconds:.1f} times as fast")


def print_throughput(history: History) -> None:
    """Print the windows trained per CPU second."""
    examples = history.make_training_examples(STEPS * Settings.tft_batch_size)
    tft = Tft(history.settings, find_used_inputs(examples.windows))
    dataset = build_stock_dataset(tft, tft.make_batch(examples.windows))
    network, loader = build_stock_network(tft, dataset), dataset.to_dataloader(batch_size=Settings.tft_batch_size)
    optimizer = Trainer(tft, examples, np.random.default_rng(0), STEPS * (ROUNDS + 2), 0.001).optimizer
    stock, ours = (STEPS * Settings.tft_batch_size) / measure_median_cpu_s(
        lambda: LightningTrainer(max_epochs=1, gradient_clip_val=1.0, **QUIET_TRAINER_OPTIONS).fit(network, loader),
        lambda: [optimizer.run_step() for _ in range(STEPS)],
        rounds=ROUNDS,
    )
    print(f"Training, windows a second: stock {stock:.0f}, Joulery {ours:.0f}, {ours / stock:.1f} times as fast")


def main() -> None:
    """Measure both implementations on the first public trace."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # Lightning logs the creation of every trainer
    torch.set_num_threads(1)
    history = History(load_traces()[0], Settings(model="tft", train_steps=1))
    fitted = fit([history.series], history.settings).fitted[history.series.name]
    print_latency(fitted, history, fitted.models["tft"])
    print_throughput(history)


if __name__ == "__main__":
    main()
