"""The training loop of the Temporal Fusion Transformer."""

import time

import numpy as np
import torch
from torch import Tensor

from forecast.models.tft import Batch, Tft, count_covariates, find_used_inputs
from forecast.models.tft_network import collect_parameters, use_single_thread
from forecast.models.tft_optimizer import Optimizer
from forecast.settings import Progress, Settings
from forecast.windows import Examples

VALIDATION_INTERVAL = 75  # optimizer steps between evaluations of the validation loss
VALIDATION_CHUNK_ROWS = 512  # windows in one forward pass, which bounds the memory of its activations
MAX_EPOCHS = 30  # the network overfits a short history long before `Settings.train_steps`
# With few day-ahead examples, the network memorizes each day by its inputs. Fewer epochs, and noise on the inputs but
# not on the regressors, regularize it toward constant gains. The noise decreases linearly with the number of examples.
# At shorter horizons, the same regularization underfits.
MAX_DAY_AHEAD_EPOCHS = 10
INPUT_NOISE = (3.0, 1.0, 0.5)  # standard deviations for the static, past and future inputs
NOISE_FREE_EXAMPLE_COUNT = 10_000
NOISE_POOL_SIZE = 4096
WARM_START_STEP_DIVISOR = 8
WARM_START_LEARNING_RATE_DIVISOR = 5


class Trainer:
    """The training set, the sampled batches and the optimizer, all on the network's device.

    A batch mixes the windows of all series. The host's generator samples them, so every device trains on the same ones.
    """

    def __init__(
        self,
        tft: Tft,
        examples: Examples,
        rng: np.random.Generator,
        step_count: int,
        max_learning_rate: float,
        noise_scale: float = 0.0,
        batch_size: int = Settings.tft_batch_size,
    ) -> None:
        self._tft, self._levels = tft, tft.make_tensor(tft.levels)
        self._batch, self._target = tft.make_batch(examples.windows), tft.make_tensor(examples.target)
        # Importance sampling weights the loss toward large-scale windows without increasing the gradient variance.
        weights, shape = np.sqrt(examples.weight), (step_count, batch_size)
        rows = [rng.choice(len(examples), shape, p=weights / weights.sum()), rng.integers(NOISE_POOL_SIZE, size=shape)]
        self._rows = torch.as_tensor(np.stack(rows, axis=1), device=self._target.device)
        self._noise = [
            tft.make_tensor(rng.normal(0, noise_scale * noise_sd, (NOISE_POOL_SIZE, *inputs.shape[1:])))
            for inputs, noise_sd in zip(self._batch, INPUT_NOISE, strict=False)
        ]
        fractions = np.arange(1, step_count + 1) / step_count
        learning_rates = max_learning_rate * np.minimum(10 * fractions, 2 * (1.02 - fractions)).clip(max=1)
        self.optimizer = Optimizer(
            collect_parameters(tft.network, tft.selectors), self._compute_loss, tft.make_tensor(learning_rates)
        )

    def _compute_loss(self, step_index: Tensor) -> Tensor:
        rows, noise_rows = self._rows[step_index][0]
        batch = self._batch.select_rows(rows)
        for inputs, noise in zip(batch, self._noise, strict=False):  # indexing copied the inputs
            inputs += noise[noise_rows]
        return _compute_losses(self._tft, batch, self._target[rows], self._levels).mean()


def train_tft(
    training: Examples,
    validation: Examples,
    settings: Settings,
    deadline_s: float,
    progress: Progress,
    previous: Tft | None = None,
    *,
    is_day_ahead: bool = False,
) -> tuple[Tft, int | None]:
    """Train a TFT with early stopping.

    Args:
        training: The training set.
        validation: The validation set.
        settings: Provides the seed, the size of the network and the training settings.
        deadline_s: The value of `time.monotonic()` after which training stops.
        progress: Called after each evaluation of the validation loss.
        previous: The model of an earlier run. If it has the same input variables, training starts from a copy of its
            weights, with fewer steps and a lower learning rate.
        is_day_ahead: Whether to regularize with `MAX_DAY_AHEAD_EPOCHS` and `INPUT_NOISE`.

    Returns:
        The model with the lowest validation loss, and the step at which training timed out, or None if it did not.
    """
    tft = Tft(settings, find_used_inputs(training.windows), count_covariates(training.windows))
    max_epochs = settings.tft_max_epochs or (MAX_DAY_AHEAD_EPOCHS if is_day_ahead else MAX_EPOCHS)
    noise_scale = max(0, 1 - len(training) / NOISE_FREE_EXAMPLE_COUNT) if is_day_ahead else 0
    step_count = min(
        settings.train_steps, max(VALIDATION_INTERVAL, max_epochs * len(training) // settings.tft_batch_size)
    )
    if previous is not None and previous.variables == tft.variables:
        tft = Tft(settings, **previous.export_arrays())
        step_count = max(1, step_count // WARM_START_STEP_DIVISOR)
        learning_rate = settings.tft_learning_rate / WARM_START_LEARNING_RATE_DIVISOR
    else:
        _initialize_output_layer(tft, training)
        learning_rate = settings.tft_learning_rate
    rng = np.random.default_rng(settings.seed)
    optimizer = Trainer(
        tft, training, rng, step_count, learning_rate, noise_scale, batch_size=settings.tft_batch_size
    ).optimizer
    early_stopping = _EarlyStopping(tft, optimizer, validation)
    timeout_step = None
    with use_single_thread():
        early_stopping.evaluate_average()  # the initial weights are a candidate too
        for step in range(1, step_count + 1):
            optimizer.run_step()
            if step < step_count and time.monotonic() > deadline_s:
                timeout_step = step
            if step % VALIDATION_INTERVAL == 0 or step in (step_count, timeout_step):
                progress("Training the TFT", step, step_count)
                if early_stopping.evaluate_average() >= settings.tft_early_stopping_rounds or timeout_step:
                    break
    progress("Training the TFT", step_count, step_count)
    optimizer.parameters.copy_(early_stopping.best_parameters)
    for selector in tft.selectors:
        selector.update_source_parameters()
    return Tft(settings, **tft.export_arrays()), timeout_step


class _EarlyStopping:
    """Tracks the moving average of the parameters that has the lowest validation loss."""

    def __init__(self, tft: Tft, optimizer: Optimizer, validation: Examples) -> None:
        self._tft, self._optimizer, self._levels = tft, optimizer, tft.make_tensor(tft.levels)
        self._batch, self._target = tft.make_batch(validation.windows), tft.make_tensor(validation.target)
        self._example_weights = tft.make_tensor(validation.weight)
        self.best_parameters = optimizer.parameters.clone()
        self._best_loss, self._evaluations_since_best = np.inf, 0

    @torch.no_grad()
    def evaluate_average(self) -> int:
        """Evaluate the moving average on the validation set, and return the number of evaluations since the best."""
        parameters, moving_average = self._optimizer.parameters, self._optimizer.moving_average
        current_parameters = parameters.clone()
        parameters.copy_(moving_average)
        chunks = torch.arange(len(self._target), device=self._target.device).split(VALIDATION_CHUNK_ROWS)
        losses = torch.cat(
            [
                _compute_losses(self._tft, self._batch.select_rows(rows), self._target[rows], self._levels)
                for rows in chunks
            ]
        )
        parameters.copy_(current_parameters)
        self._evaluations_since_best += 1
        if (loss := float(losses @ self._example_weights)) < self._best_loss:
            self.best_parameters, self._best_loss, self._evaluations_since_best = moving_average.clone(), loss, 0
        return self._evaluations_since_best


def _compute_losses(tft: Tft, batch: Batch, target: Tensor, levels: Tensor) -> Tensor:
    """Compute the pinball loss of each window. A NaN target contributes zero."""
    error = (target.nan_to_num()[..., None] - tft.compute_quantiles(batch)) * target.isfinite()[..., None]
    return (error * levels + torch.relu(-error)).mean(dim=(1, 2))


@torch.no_grad()
def _initialize_output_layer(tft: Tft, training: Examples) -> None:
    """Start at the moving average's error quantiles, so that even a briefly trained network is usable."""
    layer = tft.network.output_layer
    layer.weight.mul_(0.1)
    layer.bias.zero_()
    layer.bias[: len(tft.levels)] = tft.make_tensor(np.nanquantile(training.target, tft.levels))
