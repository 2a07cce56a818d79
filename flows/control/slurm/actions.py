"""Commands that change Slurm, and their execution."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from flows.control.slurm.commands import CommandResult, CommandRunner, SlurmError, run_command
from flows.control.slurm.queries import read_license_count

_SUCCESS_MESSAGE = re.compile(r"No error|Success")
# The job ended, started or was held after the state was read.
_STALE_JOB_MESSAGE = re.compile(
    r"Invalid job id|already (finished|completing)|no longer pending|not pending nor running|Job is not (running|susp)"
)
_MISSING_RESERVATION_MESSAGE = re.compile(r"[Rr]eservation (is invalid|.*not found)")

type ActionKind = Literal["job", "device", "reservation", "suspend", "resume"]


@dataclass(frozen=True)
class Action:
    """One idempotent command.

    Attributes:
        kind: What it changes.
        arguments: The program and its arguments.
        reason: Why, for the log.
        job_ids: The jobs that it changes.
        is_loosening: Whether it lets power rise. It is then skipped after the failure of a critical action.
        is_critical: Whether the loosening actions after it depend on it.
        requires_previous: Whether it is skipped unless every earlier action on its jobs succeeded.
        max_used_w: If set, it is skipped when more licences than this are in use.
    """

    kind: ActionKind
    arguments: tuple[str, ...]
    reason: str
    job_ids: tuple[str, ...] = ()
    is_loosening: bool = False
    is_critical: bool = False
    requires_previous: bool = False
    max_used_w: int | None = None

    @property
    def command(self) -> str:
        """The command on one printable line, without the text of the node script."""
        arguments = ["<node script>" if argument.startswith("#!") else argument for argument in self.arguments]
        return _escape_control_characters(shlex.join(arguments))

    def __str__(self) -> str:
        return f"{self.command}  # {_escape_control_characters(self.reason)}"


class ActionResult(NamedTuple):
    """The outcome of an action: its error message if it failed, and whether it was not run."""

    action: Action
    error: str | None = None
    is_skipped: bool = False


def apply_actions(actions: Iterable[Action], run: CommandRunner = run_command) -> list[ActionResult]:
    """Run actions in order, skipping those that an earlier failure has made unsafe.

    A job that ended or started since the state was read is no error: the next cycle reconciles it.

    Args:
        actions: From `plan_actions` or `plan_removal`.
        run: Runs a command.

    Returns:
        One result for each action.
    """
    results, failed_job_ids, has_critical_failure = [], set[str](), False
    for action in actions:
        is_unsafe = action.is_loosening and has_critical_failure
        is_unsafe |= action.requires_previous and not failed_job_ids.isdisjoint(action.job_ids)
        if is_unsafe or _exceeds_used_limit(action, run):
            result = ActionResult(action, is_skipped=True)
        else:
            result = ActionResult(action, _get_error(action, run(action.arguments, None)))
        if result.error or result.is_skipped:
            failed_job_ids.update(action.job_ids)
            has_critical_failure |= action.is_critical
        results.append(result)
    return results


def _exceeds_used_limit(action: Action, run: CommandRunner) -> bool:
    """Slurm does not check an increase of a running job's licences, and may have started a job meanwhile."""
    try:
        return action.max_used_w is not None and (read_license_count(run, "Used") or 0) > action.max_used_w
    except SlurmError:
        return True


def _get_error(action: Action, result: CommandResult) -> str | None:
    if not result.exit_status:
        return None
    lines: Sequence[str] = [line for line in f"{result.stderr}\n{result.stdout}".splitlines() if line.strip()]
    if not lines:
        return f"exit status {result.exit_status}"
    lines = [line for line in lines if not _SUCCESS_MESSAGE.search(line)]
    if action.arguments[1] == "delete":
        lines = [] if any(map(_MISSING_RESERVATION_MESSAGE.search, lines)) else lines
    elif action.kind in ("job", "suspend", "resume"):
        lines = [line for line in lines if not _STALE_JOB_MESSAGE.search(line)]
    return _escape_control_characters("; ".join(lines)[:1000]) or None


def _escape_control_characters(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
