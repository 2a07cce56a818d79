"""The errors that are reported to the user as a message and exit status 2."""

import difflib
import json
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

is_command_line = ContextVar("is_command_line", default=False)  # whether settings come from a command's options


class InputError(ValueError):
    """A file or a setting is invalid.

    Callers add context by assigning fields. The message is rendered from them, and is never parsed or rewritten.

    Attributes:
        problem: What is wrong and how to correct it, in full sentences.
        file: The file that is invalid, if any.
        location: The position in `file`, such as "line 7, column 'watts'".
        setting: The key that is invalid or, with `file`, the key that resolves the problem. Nested keys are dotted.
        fix: The options of `file` that resolve the problem, such as {"where": {"zone": "DE"}}. The message gives them
            for the command line or Python, and for a site file.
        option_prefix: What addresses `file` in a command's --column, --where and --unit.
        config_location: The site file and section that `setting` belongs to, such as "site.toml, [batch]".
    """

    def __init__(
        self,
        problem: str,
        *,
        file: Path | str | None = None,
        location: str = "",
        setting: str | None = None,
        fix: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(problem)
        self.problem, self.file, self.location, self.setting = problem, file, location, setting
        self.fix, self.option_prefix, self.config_location = fix, "", ""

    def __str__(self) -> str:
        source = ", ".join(filter(None, [str(self.file or ""), self.location]))
        message = ": ".join(filter(None, [self.config_location, source or self.setting, self.problem]))
        if hasattr(self.file, "setting"):  # an `InputFrame`, which no command or site file can name
            message += f" Setting: {self.setting}." if self.setting else ""
            keys = ", ".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (self.fix or {}).items())
            return f'{message} Pass `{{"path": frame, {keys}}}`.' if keys else message
        if source and self.setting:
            message += f" Setting: {format_setting(self.setting)}."
        return f"{message} {self._format_fix(self.fix)}" if self.fix else message

    def nest_setting(self, parent: str) -> None:
        """Record that `setting` is a key of the table `parent`."""
        self.setting = f"{parent}.{self.setting}" if self.setting else parent

    def _format_fix(self, fix: Mapping[str, Any]) -> str:
        arguments, keys = [], [f"path = {_format_toml_string(Path(self.file or '').name)}"]
        for key, value in fix.items():
            option = "--column" if key == "columns" else f"--{key.replace('_', '-')}"
            if isinstance(value, Mapping):
                arguments += [
                    part for name, item in value.items() for part in (option, f"{self.option_prefix}{name}={item}")
                ]
                pairs = ", ".join(
                    f"{_format_toml_string(name)} = {_format_toml_string(item)}" for name, item in value.items()
                )
                keys.append(f"{key} = {{ {pairs} }}")
            else:
                arguments += [option, value if key == "time_zone" else f"{self.option_prefix}{value}"]
                keys.append(f"{key} = {_format_toml_string(value)}")
        table = json.dumps({"path": Path(self.file or "").name, **fix}, ensure_ascii=False)
        usage = shlex.join(arguments) if is_command_line.get() else table
        return f"Use `{usage}`, or in a site file `{{ {', '.join(keys)} }}`."


class SettingError(InputError):
    """A setting is inconsistent with the data. The runner assigns its `config_location`."""


class TransientError(SettingError):
    """A server is unavailable and may recover. A flow retries the task."""


class InsufficientPowerError(SettingError):
    """A workload can do none of its work within its power budget, which fails the verdict and not the input."""


@contextmanager
def wrap_input_errors(
    file: Path | str, *errors: type[Exception], location: str = "", problem: str = "", hint: str = ""
) -> Iterator[None]:
    """Convert exceptions to an `InputError` about `file`.

    Args:
        file: The invalid file.
        errors: The exception types to convert; `ValueError` by default.
        location: The position in `file`.
        problem: Text that precedes the exception's message.
        hint: A sentence that follows it.
    """
    converted_types = errors or (ValueError,)
    try:
        yield
    except InputError, MemoryError:  # Arrow's out-of-memory error is also an ArrowException
        raise
    except converted_types as error:
        raise InputError(_format_cause(error, problem, hint), file=file, location=location) from error


@contextmanager
def wrap_setting_errors(setting: str, *errors: type[Exception], hint: str = "") -> Iterator[None]:
    """Convert `errors` (`ValueError` by default) to a `SettingError` about `setting`, followed by `hint`."""
    converted_types = errors or (ValueError,)
    try:
        yield
    except InputError:
        raise
    except converted_types as error:
        raise SettingError(_format_cause(error, "", hint), setting=setting) from error


@contextmanager
def locate_setting_errors(config_location: str) -> Iterator[None]:
    """Assign the site file and section to a `SettingError`, which the code that raises it does not know."""
    try:
        yield
    except SettingError as error:
        error.config_location = config_location
        raise


def format_option(key: str, option: str = "") -> str:
    """Return `key`, or in a command its `option`, which by default is `key` in the form --key-name."""
    return (option or f"--{key.replace('_', '-')}") if is_command_line.get() else key


def format_setting(key: str) -> str:
    """Return `key`, and in a command, whose settings may come from a site file too, also its option in parentheses."""
    return f"{key} ({format_option(key.partition('.')[0])})" if is_command_line.get() else key


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence with the valid name closest to `name`, or with all of them if none is close."""
    valid_names = list(valid_names)
    matches = difflib.get_close_matches(name.lower(), valid_names, n=1)
    return f"Did you mean '{matches[0]}'?" if matches else f"Use one of: {', '.join(valid_names)}."


def _format_toml_string(text: str) -> str:
    """A JSON string is also a TOML string."""
    return json.dumps(text, ensure_ascii=False)


def _format_cause(error: Exception, problem: str, hint: str) -> str:
    cause = str(getattr(error, "strerror", None) or error).removesuffix(".")
    return f"{f'{problem}: ' if problem else ''}{cause}. {hint}".rstrip()
