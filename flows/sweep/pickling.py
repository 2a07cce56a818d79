"""Serializes the callables in a site's settings, so that a worker needs neither the user's script nor its modules."""

import pickle
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import cloudpickle
from pydantic import BaseModel

from flows.errors import InputError
from flows.site.site_file import Site

_EXCLUDED_PACKAGE = re.compile(r"__main__|flows|forecast|optim|simcore|joulery_\w+")
_INSTALLED_FILE = re.compile(rf"^{re.escape(sysconfig.get_path('stdlib'))}/|/(site|dist)-packages/")


@dataclass(frozen=True)
class _PickledCallable:
    """It is loaded only in the process that runs the scenario, and again for each run, so that runs share no state."""

    content: bytes


def map_values(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return a copy of `value` with `function` applied to each callable and each value that is not a container."""
    if callable(value):
        return function(value)
    if isinstance(value, BaseModel):  # a key that is unset must stay unset
        return value.model_copy(
            update={key: map_values(getattr(value, key), function) for key in value.model_fields_set}
        )
    if isinstance(value, dict):
        return {key: map_values(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map_values(item, function) for item in value)
    return function(value)


def pickle_callables(site: Site) -> Site:
    """Replace each callable with its serialized form. Raise `InputError` if one cannot be serialized."""
    pickled: Site = map_values(site, lambda value: _pickle_callable(value) if callable(value) else value)
    return pickled


def unpickle_callables(site: Site) -> Site:
    """Invert `pickle_callables`."""
    restored: Site = map_values(
        site, lambda value: pickle.loads(value.content) if isinstance(value, _PickledCallable) else value
    )
    return restored


def _pickle_callable(function: Callable[..., Any]) -> _PickledCallable:
    try:
        with _register_local_modules():
            return _PickledCallable(cloudpickle.dumps(function))
    except Exception as error:
        raise InputError(
            f"{getattr(function, '__name__', function)} cannot be sent to a worker: {error}. Create that object inside "
            'the function, or name the function as "file.py:function".'
        ) from error


@contextmanager
def _register_local_modules() -> Iterator[None]:
    """Make cloudpickle send the code of modules that are not installed. By default it sends only their names."""
    registered_names = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module for name, module in [*sys.modules.items()] if name not in registered_names and _is_local(name, module)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_local(name: str, module: object) -> bool:
    if not isinstance(module, ModuleType) or _EXCLUDED_PACKAGE.fullmatch(name.partition(".")[0]):
        return False
    attributes = object.__getattribute__(module, "__dict__")  # an ordinary access would load a lazy module
    file = attributes.get("__file__") or ""
    return file.endswith(".py") and attributes.get("__name__") == name and not _INSTALLED_FILE.search(file)
