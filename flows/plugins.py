"""Users' policies and forecasters: a callable, or "file.py:function" in settings. Loading one runs its file."""

import runpy
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic.json_schema import SkipJsonSchema

from flows.errors import InputError
from flows.settings import InputPath
from simcore.frozen import Frozen


class PluginSource(Frozen):
    """A function in a Python file."""

    file: InputPath
    function: str


def _parse_reference(value: object) -> object:
    if not isinstance(value, str):
        return value
    file, _, function = value.rpartition(":")
    if not file.lower().endswith(".py") or not function.isidentifier():
        raise ValueError(f'{value!r} does not name a function; write it like "policy.py:place"')
    return {"file": file, "function": function}


Plugin = Annotated[PluginSource | SkipJsonSchema[Callable[..., Any]], BeforeValidator(_parse_reference)]


UserPlugins = dict[Annotated[str, Field(min_length=1)], Plugin]


def reserve_names(reserved_names: Collection[str]) -> AfterValidator:
    """Return a validator for `Annotated[UserPlugins, ...]` that rejects `reserved_names`."""

    def check_names(plugins: dict[str, Any]) -> dict[str, Any]:
        for name in plugins:
            if name in reserved_names:
                raise ValueError(f"'{name}' is a built-in name. Choose another name.")
        return plugins

    return AfterValidator(check_names)


def is_plugin(value: object) -> bool:
    """Return whether the setting `value` is a user's code."""
    return isinstance(value, PluginSource) or callable(value)


@dataclass(frozen=True)
class LoadedPlugin:
    """A user's callable, which is called inside `wrap_plugin_errors`.

    Attributes:
        function: The callable.
        plugin: The value that it was loaded from.
        setting: Its dotted key, such as "user_policies.mine".
    """

    function: Callable[..., Any]
    plugin: Plugin
    setting: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call `function`."""
        try:
            return self.function(*args, **kwargs)
        except Exception:  # entering a context manager on every call would take longer than a short policy
            with wrap_plugin_errors(self.plugin, self.setting):
                raise


def load_plugins(plugins: Mapping[str, Plugin]) -> dict[str, Callable[..., Any]]:
    """Load each of `plugins`, the value of the key `user_policies`. Raise `InputError` if one fails to load."""
    return {name: load_plugin(plugin, f"user_policies.{name}") for name, plugin in plugins.items()}


def load_plugin(plugin: Plugin, setting: str) -> LoadedPlugin:
    """Load `plugin`, the value of the key `setting`, running its file if it has one. Raise `InputError` on failure."""
    if callable(plugin):
        return LoadedPlugin(plugin, plugin, setting)
    if not plugin.file.is_file():
        raise InputError(f"there is no such file. Check the path in {setting}.", file=plugin.file)
    with wrap_plugin_errors(plugin, setting):
        function = runpy.run_path(str(plugin.file)).get(plugin.function)
    if not callable(function):
        raise InputError(f"it defines no function '{plugin.function}'. Check the name in {setting}.", file=plugin.file)
    return LoadedPlugin(function, plugin, setting)


@contextmanager
def wrap_plugin_errors(plugin: Plugin, setting: str) -> Iterator[None]:
    """Name the key `setting` in an exception from `plugin`.

    One from a file becomes an `InputError` with its line. One from a callable keeps its type and gets a note.
    """
    try:
        yield
    except Exception as error:
        if callable(plugin):
            error.add_note(f"Raised by {setting}.")
            raise
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(plugin.file)
        ]
        lines += [error.lineno] if isinstance(error, SyntaxError) and error.filename == str(plugin.file) else []
        raise InputError(
            f"{type(error).__name__}: {error}. Correct {setting}.",
            file=plugin.file,
            location=f"line {lines[-1]}" if lines else "",
        ) from error
