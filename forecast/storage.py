"""The saved model format: a NumPy .npz archive of plain arrays, one of which is a JSON header. It has no pickle."""

import io
import json
import zipfile
import zlib
from dataclasses import asdict
from typing import Any

import numpy as np

from forecast.daily import find_day_steps
from forecast.fitted import FittedSeries, TrainingRecord
from forecast.models.adaptive import Adaptive
from forecast.models.linear import Linear
from forecast.models.rules import Rule
from forecast.models.user import UnsavedModel
from forecast.profile import Profile
from forecast.series import ForecastError, Series
from forecast.settings import Settings
from forecast.windows import Model, SeriesModel, make_windows

FORMAT_VERSION = 3  # earlier versions lack only fields whose defaults give their forecasts
MAX_UNCOMPRESSED_BYTES = 1 << 30
_CORRUPTION_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RuntimeError,
    EOFError,
    OSError,
    zipfile.BadZipFile,
    zlib.error,
)

ForecasterFields = tuple[Settings, float, dict[str, FittedSeries], list[str]]


def serialize_models(
    settings: Settings, step_s: float, fitted_by_name: dict[str, FittedSeries], notes: list[str]
) -> bytes:
    """Serialize the fields of a `Forecaster` as a compressed archive."""
    # All series share the TFT and the boosting model, so each model is stored once and referenced by index.
    models = {id(model): (name, model) for fitted in fitted_by_name.values() for name, model in fitted.models.items()}
    index_by_id = {model_id: index for index, model_id in enumerate(models)}
    header = {
        "format_version": FORMAT_VERSION,
        "settings": vars(settings) | {"user_models": list(settings.user_models)},
        "step_s": step_s,
        "notes": notes,
        "models": [name for name, _ in models.values()],
        "series": {
            name: {
                "profile": asdict(fitted.profile),
                "models": [index_by_id[id(model)] for model in fitted.models.values()],
                "weights": fitted.weights,
                "training": fitted.training and asdict(fitted.training),
            }
            for name, fitted in fitted_by_name.items()
        },
    }
    arrays: dict[str, Any] = {"header": np.frombuffer(json.dumps(header, default=np.generic.item).encode(), np.uint8)}
    for index, (_, model) in enumerate(models.values()):
        arrays |= {f"{index}/{array_name}": array for array_name, array in model.export_arrays().items()}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def deserialize_models(data: bytes) -> ForecasterFields:
    """Deserialize and validate the output of `serialize_models`.

    Raises:
        ForecastError: `data` is corrupt, has another format version, or exceeds `MAX_UNCOMPRESSED_BYTES`. The message
            becomes a note of a run that retrains.
    """
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            _check_archive(archive.zip)
            return _parse_arrays(dict(archive))
    except ForecastError:
        raise
    except _CORRUPTION_ERRORS as error:
        raise ForecastError(
            "The saved model is damaged or is not a forecast model. Delete it to train again."
        ) from error


def _check_archive(archive: zipfile.ZipFile) -> None:
    """Verify sizes and checksums first, because NumPy parses an array's header and allocates it before the CRC."""
    if sum(member.file_size for member in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
        raise ForecastError(
            f"The saved model unpacks to over {MAX_UNCOMPRESSED_BYTES >> 20:,} MiB. Delete it to train again."
        )
    if member_name := archive.testzip():
        raise ValueError(f"The archive member {member_name!r} has an invalid checksum.")


def _parse_arrays(arrays: dict[str, np.ndarray]) -> ForecasterFields:
    header = json.loads(arrays.pop("header").tobytes())
    if header["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise ForecastError(
            f"The saved model has format version {header['format_version']}, and this Joulery reads versions 1 to "
            f"{FORMAT_VERSION}. Use the Joulery that wrote it, or delete it to train again."
        )
    user_models = {name: UnsavedModel(name) for name in header["settings"].pop("user_models", [])}
    settings, model_names = Settings(**header["settings"], user_models=user_models), header["models"]
    arrays_by_model: list[dict[str, np.ndarray]] = [{} for _ in model_names]
    for path, array in arrays.items():
        model_index, array_name = path.split("/")
        arrays_by_model[int(model_index)][array_name] = array
    models: dict[int, Model | SeriesModel] = {}
    fitted_by_name = {}
    for name, entry in header["series"].items():
        profile = Profile(**_convert_lists_to_tuples(entry["profile"]))
        for index in set(entry["models"]) - models.keys():
            models[index] = _build_model(model_names[index], arrays_by_model[index], settings, profile)
        fitted_by_name[name] = FittedSeries(
            settings,
            profile,
            {model_names[index]: models[index] for index in entry["models"]},
            entry["weights"],
            entry["training"] and TrainingRecord(**_convert_lists_to_tuples(entry["training"])),
        )
    _validate_models(fitted_by_name, header["step_s"])
    return settings, header["step_s"], fitted_by_name, header["notes"]


def _validate_models(fitted_by_name: dict[str, FittedSeries], step_s: float) -> None:
    """Run a test forecast with each model, so that an inconsistent archive fails on loading and not during a plan."""
    validated_ids = set()
    for fitted in fitted_by_name.values():
        if not fitted.weights.keys() <= fitted.models.keys() or not np.isclose(sum(fitted.weights.values()), 1):
            raise ValueError(f"weights is {fitted.weights}, but must sum to 1 over the models {list(fitted.models)}.")
        profile, horizon = fitted.profile, fitted.settings.horizon
        if profile.day_steps not in (0, find_day_steps(step_s, horizon)) or not 1 <= profile.lead_groups <= horizon:
            raise ValueError(f"day_steps or lead_groups of {profile} is inconsistent with step_s and horizon.")
        windows = make_windows(Series("test", np.arange(4.0), step_s), np.array([4]), fitted.profile, fitted.settings)
        for name, model in fitted.models.items():
            if id(model) not in validated_ids and not isinstance(model, SeriesModel | UnsavedModel):
                validated_ids.add(id(model))
                quantiles = model.predict(windows)
                if (
                    quantiles.shape != (1, horizon, len(fitted.settings.model_levels))
                    or not np.isfinite(quantiles).all()
                ):
                    raise ValueError(f"The model {name} returns non-finite quantiles, or the wrong shape.")


def _convert_lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def _build_model(name: str, arrays: dict[str, np.ndarray], settings: Settings, profile: Profile) -> Model | SeriesModel:
    if name in settings.user_models:
        return UnsavedModel(name)
    if name == "adaptive":
        if not (profile.day_steps and profile.typical > 0):
            raise ValueError("The adaptive model needs positive day_steps and typical in its profile.")
        return Adaptive(profile, settings.horizon, settings.model_levels)
    if name == "pretrained":
        from forecast.models.pretrained import Pretrained

        return Pretrained(settings)
    if name == "tft":
        from forecast.models.tft import Tft

        return Tft(settings, **arrays)
    if name == "boosting":
        from forecast.models.boosting import Boosting

        return Boosting(**arrays)
    return Linear(**arrays) if name == "linear" else Rule(name, **arrays)
