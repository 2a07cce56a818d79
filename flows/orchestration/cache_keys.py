"""Derives a step's cache key from its arguments, the content of its input files, and the code."""

import hashlib
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import numpy as np
from pydantic import BaseModel

import forecast
from flows import steps
from flows.input_file import get_file_options
from flows.outputs.run import PACKAGES
from flows.outputs.run_directory import hash_file
from flows.plugins import is_plugin
from flows.records import Record
from flows.sections import Context
from flows.site.battery_operation import operate_site_battery
from flows.site.inputs import PowerInputs
from flows.sources import iter_nested_values, select_run_fields
from flows.steps import LoadedSection, SectionSource
from flows.training import ModelSettings, train_model

CACHED_STEPS = (
    steps.read_traces,
    train_model,
    steps.forecast_load,
    steps.run_workload,
    steps.run_analysis,
    operate_site_battery,
)
_OTHER_PACKAGES = ("scipy", "networkx", "pyarrow", "pydantic")
_CODE_PACKAGES = ("flows", "forecast", "joulery_values", "optim", "simcore")
_SOURCES = dict.fromkeys(_CODE_PACKAGES, "*.py") | {"joulery_data": "profiles/*"}


class _UncacheableError(Exception):
    """An argument of a step contains a user's code or names an unhashed file, so no hash determines its result."""


def compute_cache_key(step: Callable, args: Sequence[object], saved_model: bytes | None = None) -> str | None:
    """Hash a call of `step`. Prefect's `INPUTS` policy would hash the name of a file, and not its content.

    Args:
        step: The step.
        args: Its arguments.
        saved_model: The model to assume in a `Context`, in place of the one on disk.

    Returns:
        The key, or None if the call must not be cached.
    """
    sources = [arg.source if isinstance(arg, LoadedSection) else arg for arg in args]
    source = next((arg for arg in sources if isinstance(arg, SectionSource)), None)
    if step not in CACHED_STEPS or (source and not _is_reproducible(source)):
        return None

    def encode_value(value: object) -> object:
        match value:
            case _ if is_plugin(value):
                raise _UncacheableError
            case Path() if source:  # inputs may move to another directory
                return value.name, source.input_hashes[value], get_file_options(value)
            case Path() if step is operate_site_battery:  # `PowerInputs` holds its content
                return None
            case PowerInputs() if value.settings.forecast:  # its covariates and weights are read within the step
                raise _UncacheableError
            case PowerInputs():
                return [getattr(value, field.name) for field in fields(value) if field.name != "modified_s"]
            case SectionSource():
                return value.name, value.settings
            case Context(saved_model_path=path):
                return value.seed, saved_model or (path.read_bytes() if path and path.is_file() else None)
            case bytes():
                return hashlib.sha256(value).hexdigest()
            case np.ndarray():
                return value.dtype.str, value.shape, value.tobytes()
            case Record():
                return dict(value)
            case BaseModel():  # a key that is set overrides its section's, even if it has the default value
                return select_run_fields(value), sorted(value.model_fields_set), _stat_pretrained_files(value)
            case Mapping():
                return dict(value)
            case _ if is_dataclass(value):
                attributes = {field.name: getattr(value, field.name) for field in fields(value)}
                return attributes, _stat_pretrained_files(value)
        return repr(value)

    values = [compute_code_version(), step.__name__, [arg for arg in sources if not callable(arg)]]
    try:
        return hashlib.sha256(json.dumps(values, default=encode_value).encode()).hexdigest()
    except _UncacheableError:
        return None


@cache
def compute_code_version() -> str:
    """Hash the source, the profiles and the library versions. A checkout changes without a new version number."""
    hashes = [hash_file(path) for name, pattern in _SOURCES.items() for path in sorted(_get_root(name).rglob(pattern))]
    return hashlib.sha256(repr((sys.version, *map(version, PACKAGES + _OTHER_PACKAGES), hashes)).encode()).hexdigest()


def _is_reproducible(source: SectionSource) -> bool:
    """A user's policy can import or read anything, and a pipe cannot be hashed without draining it."""
    return not source.is_stale and all(
        value in source.input_hashes if isinstance(value, Path) else not is_plugin(value)
        for value in iter_nested_values(source.settings)
    )


def _stat_pretrained_files(settings: object) -> list[tuple[str, int, int]]:
    """Return the name, size and modification time of each file in a `pretrained` directory: too large to hash."""
    if not (isinstance(settings, ModelSettings | forecast.Settings) and settings.pretrained):
        return []
    paths = sorted(path for path in Path(settings.pretrained).glob("*") if path.is_file())
    return [(path.name, (status := path.stat()).st_size, status.st_mtime_ns) for path in paths]


def _get_root(package: str) -> Path:
    return Path(str(files(package)))
