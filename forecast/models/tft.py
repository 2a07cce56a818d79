"""The Temporal Fusion Transformer as a demand model: its input variables, and the map from outputs to quantiles."""

from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forecast.grid import sample_stratified
from forecast.models.tft_network import (
    Inputs,
    Outputs,
    build_network,
    build_selectors,
    run_forward_pass,
    use_single_thread,
)
from forecast.profile import CLOCK_CYCLES_S
from forecast.series import Bools, Floats, Indexes
from forecast.settings import Settings
from forecast.windows import (
    BASELINE_NAMES,
    CYCLES_BY_SEASON,
    SHAPE_NAMES,
    SUMMARY_NAMES,
    Windows,
    build_lead_interpolation,
    compute_bin_edges,
)

# The variable names are part of the saved model format, because they occur in the keys of the state dict.
CLOCK_NAMES = tuple(f"{cycle} ({function})" for function in ("sine", "cosine") for cycle in CLOCK_CYCLES_S)
STATIC_NAMES = (*SUMMARY_NAMES, *(f"usual level by {season}" for season in CYCLES_BY_SEASON), *CLOCK_NAMES)
PAST_NAMES = ("demand", "roughness", "steps back")
SEASONAL_NAMES = (*SHAPE_NAMES, *BASELINE_NAMES)
# Reference levels are these columns of `Windows.summary`, and the means of this many of the newest context bins.
REFERENCE_COLUMNS = [
    index for index, name in enumerate(SUMMARY_NAMES) if name.endswith(("of 1 context", "of 8 contexts"))
]
REFERENCE_BIN_COUNTS = (1, 4, 8)
MAX_REFERENCE_LEVEL = 20  # in units of `Windows.scale`
GAIN_SCALE = 0.2  # makes the gains train more slowly than the offset, because they multiply inputs that can be large
MAX_IMPORTANCE_WINDOWS = 100  # each variable costs one forward pass on them


class Batch(NamedTuple):
    """The tensors of a set of windows: the three network inputs, and the regressors that its outputs multiply."""

    static: Tensor
    past: Tensor
    future: Tensor
    reference_levels: Tensor  # (origins, levels): a constant 1 for the offset, then the reference levels
    shapes: Tensor  # (origins, horizon, used seasonal shapes + known covariates)

    def select_rows(self, index: Tensor | slice) -> Batch:
        """Return the windows at `index`."""
        return Batch(*(tensor[index] for tensor in self))


def find_used_inputs(windows: Windows) -> Bools:
    """Return a mask over `STATIC_NAMES + SEASONAL_NAMES` of the inputs that are nonzero in any window.

    The other inputs are omitted from the network, where they would only cost time.
    """
    is_seasonal_used = (values.any(axis=(0, 1)) for values in (windows.shapes, windows.baselines))
    return np.concatenate([_build_static_features(windows).any(axis=0), *is_seasonal_used])


def count_covariates(windows: Windows) -> Indexes:
    """Return the number of known covariates and the number of observed covariates."""
    return np.array([windows.known.shape[2], windows.observed.shape[1]])


class Tft:
    """A TFT whose encoder reads the context in bins of increasing width, and whose decoder predicts at the lead knots.

    The outputs are gains on reference levels, seasonal shapes and covariates, so a forecast can follow a larger change
    than any in the training set.

    Args:
        settings: Provides the context, the horizon, the quantile levels, the size and the seed.
        used: The mask of the inputs in use. Inputs past its end are unused.
        covariate_counts: The result of `count_covariates`, or None without covariates. This name and `used` are array
            names of the saved model format.
        **weights: The network's state dict. Without it, the network is initialized for training.

    Attributes:
        levels: The quantile levels.
        variables: The names of the static, past and future input variables.
        network: The layers of pytorch-forecasting's network.
        selectors: The variable selection of `network`, whose per-variable weights they copy.
    """

    def __init__(
        self, settings: Settings, used: np.ndarray, covariate_counts: np.ndarray | None = None, **weights: np.ndarray
    ) -> None:
        self.levels = settings.model_levels
        self._input_mask = np.pad(used, (0, len(STATIC_NAMES) + len(SEASONAL_NAMES) - len(used)))
        self._static_mask, self._shape_mask = np.split(self._input_mask, [len(STATIC_NAMES)])
        self._covariate_counts = np.zeros(2, np.int64) if covariate_counts is None else covariate_counts
        known_names, static_covariate_names = _build_covariate_names(*self._covariate_counts)
        static_names = (*compress(STATIC_NAMES, self._static_mask), *static_covariate_names)
        shape_names = (*compress(SEASONAL_NAMES, self._shape_mask), *known_names)
        self.variables = (static_names, PAST_NAMES, ("steps ahead", *shape_names))
        level_names = (
            "offset",
            *["demand"] * len(REFERENCE_BIN_COUNTS),
            *(SUMMARY_NAMES[column] for column in REFERENCE_COLUMNS),
            *static_covariate_names,
        )
        self._column_names = (*self.variables, level_names, shape_names)  # of each tensor of a `Batch`
        output_size = len(self.levels) * (len(level_names) + len(shape_names))
        self.network = build_network(*self.variables, output_size, settings).eval()
        if weights:
            self.network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        self.selectors = build_selectors(self.network)
        self._bin_edges = compute_bin_edges(settings.context)
        self._interpolation = build_lead_interpolation(settings.horizon)
        self._knots_to_leads = self.make_tensor(self._interpolation.T)

    def make_tensor(self, array: np.ndarray) -> Tensor:
        """Convert `array` to a contiguous float32 tensor on the network's device."""
        return torch.as_tensor(np.ascontiguousarray(array, dtype=np.float32), device=self.network.device)

    def make_batch(self, windows: Windows) -> Batch:
        """Convert `windows` to tensors, with the network's inputs compressed by arcsinh."""
        lag_positions = np.broadcast_to(np.linspace(-1, 1, windows.past.shape[1]), windows.past.shape)
        past = np.stack([windows.past, windows.roughness, lag_positions], axis=-1)[:, ::-1]
        knot_count = self._interpolation.shape[1]
        lead_positions = np.broadcast_to(np.linspace(-1, 1, knot_count)[:, None], (len(windows), knot_count, 1))
        seasonal = np.concatenate([windows.shapes, windows.baselines], axis=-1)[..., self._shape_mask]
        shapes = np.concatenate([seasonal, windows.known], axis=-1)
        knot_shapes = (self._interpolation / self._interpolation.sum(axis=0)).T @ shapes
        future = np.concatenate([lead_positions, knot_shapes], axis=-1)
        static = np.hstack([_build_static_features(windows)[:, self._static_mask], _build_static_covariates(windows)])
        inputs = map(np.arcsinh, (static, past, future))
        return Batch(*map(self.make_tensor, (*inputs, _build_reference_levels(windows), GAIN_SCALE * shapes)))

    def compute_quantiles(self, batch: Batch) -> Tensor:
        """Compute differentiable normalized quantiles of shape (origins, horizon, quantiles).

        The gains are interpolated between knots, and the shapes that they multiply restore the per-step detail.
        """
        gains = self._run_network(batch).prediction.unflatten(-1, (-1, len(self.levels))).permute(0, 3, 2, 1)
        level_gains, shape_gains = gains.split([batch.reference_levels.shape[1], batch.shapes.shape[2]], dim=2)
        trend = (batch.reference_levels[:, None, :, None] * level_gains.contiguous()).sum(dim=2) @ self._knots_to_leads
        shapes = batch.shapes.mT.contiguous()[:, None]  # the leads are the innermost axis, which is vectorized
        return (trend + (shapes * (shape_gains @ self._knots_to_leads)).sum(dim=2)).mT

    def predict(self, windows: Windows) -> Floats:
        """Return normalized quantiles of shape (origins, horizon, quantiles)."""
        with torch.inference_mode(), use_single_thread():
            return self.compute_quantiles(self.make_batch(windows)).cpu().numpy().astype(np.float64)

    def compute_attention(self, windows: Windows) -> tuple[Floats, dict[str, float]]:
        """Compute the mean attention on each lag and the importance of each variable. Each sums to 1."""
        sample = windows[sample_stratified(np.arange(len(windows)), MAX_IMPORTANCE_WINDOWS)]
        with torch.inference_mode(), use_single_thread():
            attention = self._run_network(self.make_batch(windows)).attention
            by_variable = self._compute_importance(self.make_batch(sample))
        bin_widths = np.diff(self._bin_edges)
        by_bin = attention.mean(dim=(0, 1, 2))[: len(bin_widths)].cpu().numpy()[::-1].astype(np.float64)
        return np.repeat(by_bin / by_bin.sum() / bin_widths, bin_widths), by_variable

    def export_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to save: the input mask, the covariate counts and the network's state dict."""
        return {"used": self._input_mask, "covariate_counts": self._covariate_counts} | {
            name: tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()
        }

    def _compute_importance(self, batch: Batch) -> dict[str, float]:
        """Compute each variable's share of the change in the quantiles when variables are replaced by their means.

        The variable selection weights would omit the effect of a variable as a regressor, which is often the larger.
        """
        quantiles, changes = self.compute_quantiles(batch), {}
        for name in chain(*self.variables):
            ablated = Batch(*(tensor.clone() for tensor in batch))
            for tensor, column_names in zip(ablated, self._column_names, strict=True):
                for column in np.flatnonzero(np.array(column_names, str) == name).tolist():
                    tensor[..., column] = tensor[..., column].mean()
            changes[name] = float((self.compute_quantiles(ablated) - quantiles).abs().mean()) + 1e-12
        total_change = sum(changes.values())
        return {name: change / total_change for name, change in changes.items()}

    def _run_network(self, batch: Batch) -> Outputs:
        return run_forward_pass(self.network, self.selectors, Inputs(batch.static, batch.past, batch.future))


def _build_covariate_names(known_count: int, observed_count: int) -> tuple[list[str], list[str]]:
    """Name the columns of `Windows.known` and those of `_build_static_covariates`."""
    known_names = [f"known covariate {index}" for index in range(known_count)]
    observed_names = [
        f"observed covariate {index} ({statistic})"
        for index in range(observed_count)
        for statistic in ("latest", "recent mean")
    ]
    return known_names, [*(f"{name} (recent mean)" for name in known_names), *observed_names]


def _build_static_covariates(windows: Windows) -> Floats:
    return np.hstack([windows.known_past, windows.observed.reshape(len(windows), -1)])


def _build_static_features(windows: Windows) -> Floats:
    return np.hstack([windows.summary, windows.seasonal_level, windows.encode_clock(np.zeros(1, np.int64))[:, 0]])


def _build_reference_levels(windows: Windows) -> Floats:
    recent_means = (windows.past[:, :bin_count].mean(axis=1) for bin_count in REFERENCE_BIN_COUNTS)
    levels = np.column_stack([*recent_means, windows.summary[:, REFERENCE_COLUMNS], _build_static_covariates(windows)])
    return np.insert(GAIN_SCALE * np.clip(levels, -MAX_REFERENCE_LEVEL, MAX_REFERENCE_LEVEL), 0, 1, axis=1)
