"""A pretrained Chronos-2 model, which forecasts a series without training on it. It needs the extra `pretrained`.

Only `config.json` and `model.safetensors` are read, and the model's class is fixed here. A checkpoint therefore cannot
run code through pickled weights, remote modules, adapters or attention kernels.
"""

import hashlib
import json
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from forecast.series import Floats, ForecastError, Indexes, Series
from forecast.settings import Settings

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
CONFIG_KEYS = (
    *("d_model", "d_kv", "d_ff", "num_layers", "num_heads", "layer_norm_epsilon", "feed_forward_proj"),
    *("vocab_size", "pad_token_id", "rope_theta", "chronos_config"),
)
HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
BATCH_SIZE = 8  # rows (targets and covariates) per forward pass, which bounds memory use
MAX_CACHED_VALUES = 4_000_000  # 32 MB of forecasts


class Checkpoint:
    """A loaded network, with a least-recently-used cache of its forecasts.

    Attributes:
        pipeline: The `chronos.Chronos2Pipeline`.
    """

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self._forecasts_by_key: OrderedDict[bytes, Floats] = OrderedDict()
        self._cached_value_count = 0

    def predict(self, inputs: Sequence[dict[str, Any]], horizon: int, levels: Floats) -> Floats:
        """Return the quantiles for each of the pipeline's `inputs`, of shape (inputs, horizon, levels)."""
        keys = [_hash_input(single_input, horizon) + levels.tobytes() for single_input in inputs]
        cache = self._forecasts_by_key
        if missing := {key: single_input for key, single_input in zip(keys, inputs, strict=True) if key not in cache}:
            forecasts, _ = self.pipeline.predict_quantiles(
                list(missing.values()), horizon, levels.tolist(), batch_size=BATCH_SIZE
            )
            for key, forecast in zip(missing, forecasts, strict=True):
                cache[key] = np.sort(np.asarray(forecast[0], dtype=np.float64))
                self._cached_value_count += cache[key].size
        for key in keys:
            cache.move_to_end(key)
        quantiles = np.stack([cache[key] for key in keys])
        while self._cached_value_count > MAX_CACHED_VALUES:
            self._cached_value_count -= cache.popitem(last=False)[1].size
        return quantiles


@dataclass(frozen=True)
class Pretrained:
    """The checkpoint that `settings.pretrained` names, which is loaded on the first forecast.

    The name is a directory with `config.json` and `model.safetensors`, or a model on the Hugging Face Hub, such as
    "amazon/chronos-2". A hub model is downloaded only if it is not in the hub's local cache.
    """

    settings: Settings

    def export_arrays(self) -> dict[str, np.ndarray]:
        """Return no arrays: a saved forecaster stores the checkpoint's name in its settings, and not the weights."""
        return {}

    def forecast(self, series: Series, origins: Indexes) -> Floats:
        """Forecast from each origin with the model's full context, and with the covariates of `series`.

        Args:
            series: The values and covariates. The forecast from origin `o` depends only on `series.values[:o]`, on
                the observed covariates before `o`, and on the known covariates before `o + horizon`.
            origins: The first step of each forecast.

        Returns:
            The quantiles in the unit of `series.values`, of shape (origins, horizon, quantiles). They are zero at an
            origin whose context has no known value.

        Raises:
            ForecastError: The extra is not installed, or the checkpoint is not Chronos-2 in safetensors format.
        """
        checkpoint, horizon = load_checkpoint(str(self.settings.pretrained)), self.settings.horizon
        context_length = checkpoint.pipeline.model_context_length
        quantiles = np.zeros((len(origins), horizon, len(self.settings.model_levels)))
        for start in range(0, len(origins), BATCH_SIZE):
            contexts = {
                index: slice(max(0, origin - context_length), origin)
                for index, origin in enumerate(origins[start : start + BATCH_SIZE], start)
            }
            inputs = {
                index: _build_input(series, context, horizon)
                for index, context in contexts.items()
                if not np.isnan(series.values[context]).all()
            }
            if inputs:
                quantiles[list(inputs)] = checkpoint.predict(list(inputs.values()), horizon, self.settings.model_levels)
        return quantiles


@lru_cache(maxsize=1)
def load_checkpoint(source: str) -> Checkpoint:
    """Load the checkpoint `source`, as described in `Pretrained`, on a GPU if there is one.

    Raises:
        ForecastError: The extra is not installed, or `source` is not a Chronos-2 checkpoint in safetensors format.
    """
    if not find_spec("chronos"):
        raise ForecastError(
            f"pretrained is '{source}', but the package chronos-forecasting is not installed. "
            "Install Joulery with the extra `pretrained` (pip install '.[pretrained]'), or remove the setting."
        )
    directory = Path(source) if Path(source).is_dir() else _download_checkpoint(source)
    for file_name in (WEIGHTS_FILE, CONFIG_FILE):
        if not (directory / file_name).is_file():
            raise ForecastError(
                f"The pretrained model '{source}' has no {file_name}. It needs {CONFIG_FILE} and {WEIGHTS_FILE}; "
                "pickled weights, such as pytorch_model.bin, are never loaded."
            )
    try:
        return Checkpoint(_build_pipeline(directory))
    except Exception as error:  # transformers, safetensors and chronos share no exception class
        raise ForecastError(f"The pretrained model '{source}' is not a valid Chronos-2 checkpoint: {error}") from error


def _download_checkpoint(name: str) -> Path:
    """Return the snapshot directory of the hub model `name`, and download it unless it is cached."""
    if not HUB_NAME_PATTERN.fullmatch(name):
        raise ForecastError(f"pretrained is '{name}', which is neither a directory nor a hub name (owner/model).")
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    if all(isinstance(path := try_to_load_from_cache(name, file), str) for file in (CONFIG_FILE, WEIGHTS_FILE)):
        return Path(str(path)).parent
    try:
        return Path(snapshot_download(name, allow_patterns=[CONFIG_FILE, WEIGHTS_FILE]))
    except (OSError, ValueError) as error:
        raise ForecastError(
            f"pretrained is '{name}', which is not a directory, and its download failed: {error}"
        ) from error


def _build_pipeline(directory: Path) -> Any:
    import torch
    from chronos.chronos2 import Chronos2CoreConfig, Chronos2Model, Chronos2Pipeline
    from safetensors.torch import load_file
    from transformers.initialization import no_init_weights

    config = json.loads((directory / CONFIG_FILE).read_bytes())
    if (architectures := config.get("architectures")) != ["Chronos2Model"]:
        raise ValueError(f"architectures in {CONFIG_FILE} is {architectures}, not ['Chronos2Model'].")
    with no_init_weights():
        network = Chronos2Model(Chronos2CoreConfig(**{key: config[key] for key in CONFIG_KEYS if key in config}))
    network.load_state_dict(load_file(directory / WEIGHTS_FILE), assign=True)
    return Chronos2Pipeline(network.to("cuda" if torch.cuda.is_available() else "cpu", torch.float32).eval())


def _build_input(series: Series, context: slice, horizon: int) -> dict[str, Any]:
    """Build the pipeline's input for the forecast that starts at `context.stop`."""
    observed = {f"observed {name}": values for name, values in series.observed.items()}
    known = {f"known {name}": values for name, values in series.known.items()}
    future = slice(context.stop, context.stop + horizon)
    return {
        "target": series.values[context].copy(),  # PyTorch warns about a read-only array
        "past_covariates": {name: _slice_padded(values, context) for name, values in (observed | known).items()},
        "future_covariates": {name: _slice_padded(values, future) for name, values in known.items()},
    }


def _slice_padded(values: Floats, steps: slice) -> Floats:
    """Return `values[steps]`, with NaN for the steps past the end."""
    return np.pad(values[steps], (0, steps.stop - steps.start - len(values[steps])), constant_values=np.nan)


def _hash_input(single_input: Mapping[str, Any], horizon: int) -> bytes:
    digest = hashlib.blake2b(str(horizon).encode())
    for name, value in single_input.items():
        digest.update(name.encode())
        digest.update(_hash_input(value, horizon) if isinstance(value, Mapping) else value.tobytes())
    return digest.digest()
