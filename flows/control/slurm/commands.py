"""Runs Slurm's client commands. No argument passes through a shell."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from flows.errors import TransientError

TIMEOUT_S = 60
# These variables filter or reformat output, or make srun join the caller's job.
_IGNORED_PREFIXES = ("SQUEUE_", "SINFO_", "SCONTROL_", "SRUN_", "SLURM_")
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")


class SlurmError(TransientError):
    """A query of Slurm failed, or its output cannot be parsed."""


class CommandResult(NamedTuple):
    """The exit status and the output of a command."""

    exit_status: int
    stdout: str = ""
    stderr: str = ""


class CommandRunner(Protocol):
    """The signature of `run_command`."""

    def __call__(self, arguments: Sequence[str], environment: Mapping[str, str] | None = None, /) -> CommandResult:
        """Run a command, with `environment` added to the process's own."""


def run_command(arguments: Sequence[str], environment: Mapping[str, str] | None = None, /) -> CommandResult:
    """Run a Slurm command that prints times as epoch seconds and parses them as UTC.

    Args:
        arguments: The program and its arguments.
        environment: Additional environment variables.

    Returns:
        The result. A timeout has exit status 124, and a program that cannot be started 127.
    """
    variables = {
        name: value
        for name, value in os.environ.items()
        if name in _CONNECTION_VARIABLES or not name.startswith(_IGNORED_PREFIXES)
    }
    variables |= {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0", "TZ": "UTC", "LC_ALL": "C", **(environment or {})}
    try:
        process = subprocess.run(
            arguments, stdin=subprocess.DEVNULL, capture_output=True, env=variables, timeout=TIMEOUT_S, check=False
        )
    except subprocess.TimeoutExpired:
        return CommandResult(124, stderr=f"timeout after {TIMEOUT_S} s")
    except OSError as error:
        return CommandResult(127, stderr=f"cannot start {arguments[0]}: {error.strerror}")
    # fsdecode round-trips any bytes, so an administrator's comment is written back unchanged.
    return CommandResult(process.returncode, os.fsdecode(process.stdout), process.stderr.decode(errors="replace"))


def read_output(run: CommandRunner, arguments: Sequence[str], environment: Mapping[str, str] | None = None) -> str:
    """Run a query and return its standard output.

    Raises:
        SlurmError: The exit status is not 0.
    """
    result = run(arguments, environment)
    if result.exit_status:
        cause = " ".join((result.stderr or result.stdout).split())[:500].rstrip(".")
        raise SlurmError(
            f"{arguments[0]} failed with exit status {result.exit_status}: {cause}. "
            "Check that Slurm's client commands are on PATH and that `scontrol ping` succeeds."
        )
    return result.stdout
