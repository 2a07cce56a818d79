"""Runs the cycles at their interval, and reports each one."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from flows.control.controller import Controller
from flows.control.metrics import CycleReport
from flows.control.output import ControlOutput
from flows.control.slurm.actions import Action, ActionResult, apply_actions
from flows.control.slurm.commands import CommandRunner
from flows.control.slurm.queries import read_cluster_state
from flows.errors import InputError
from flows.stop_signals import defer_stop_signals

type Printer = Callable[[str], None]

_SIGNAL_POLL_S = 0.1
_MISSING_LICENSE = "Slurm has no licence watts. Install the files that `joulery control SITE --setup DIR` writes."


class ControlLoop:
    """Connects a controller to Slurm, the terminal and the output directory.

    Args:
        controller: Decides each cycle.
        run_command: Runs a Slurm command.
        output: Where to write. None selects a dry run, which changes neither Slurm nor a file.
        print_message: Prints one line.
    """

    def __init__(
        self, controller: Controller, run_command: CommandRunner, output: ControlOutput | None, print_message: Printer
    ) -> None:
        self._controller, self._run_command, self._output = controller, run_command, output
        self._print_message = print_message
        self._faults: Mapping[str, str] = {}
        self._printed_actions: set[str] | None = None
        self._success_s = 0.0

    def run_cycle(self) -> CycleReport:
        """Run one cycle. A failure is in the report, and is not raised."""
        start_s, report = time.time(), CycleReport()
        results: list[ActionResult] = []
        try:
            results = self._reconcile_cluster(report)
        except Exception as error:  # the next cycle retries, and Slurm holds the cap meanwhile
            report.faults["cycle"] = str(error) if isinstance(error, InputError) else repr(error)
        failures = [result for result in results if result.error]
        if failures:
            report.faults["slurm"] = f"an action failed: {failures[0].error}"
        if not report.has_failed:
            self._success_s = start_s
        report.gauges |= {
            "heartbeat_timestamp_seconds": start_s,
            "success_timestamp_seconds": self._success_s,
            "cycle_duration_seconds": time.time() - start_s,
            "actions": len(results),
            "failed_actions": len(failures),
        }
        if output := self._output:
            with _report_output_errors(report):
                output.write_metrics(report.render_metrics(self._controller.site.title))
            with _report_output_errors(report):
                output.append_records(start_s, [*self._list_fault_changes(report), *map(build_action_record, results)])
        for change in self._list_fault_changes(report):
            self._print_message(f"{change['event'].capitalize()}: {change['source']}: {change['reason']}")
        self._faults = report.faults
        return report

    def _reconcile_cluster(self, report: CycleReport) -> list[ActionResult]:
        cluster = read_cluster_state(self._run_command)
        if cluster.license_total_w is None:
            if self._output:
                raise InputError(_MISSING_LICENSE)
            report.faults["setup"] = _MISSING_LICENSE
        actions = self._controller.plan_cycle(cluster, report)
        if not self._output:
            self._print_new_actions(actions)
            return []
        with _report_output_errors(report):
            self._output.write_state(self._controller.state)
        results = apply_actions(actions, self._run_command)
        for result in results:
            self._print_message(format_result(result))
        return results

    def _print_new_actions(self, actions: Sequence[Action]) -> None:
        """A dry run repeats its actions in every cycle, so only those that differ from the last cycle's are printed."""
        lines = [str(action) for action in actions]
        if not lines and self._printed_actions != set():
            self._print_message("Nothing to change.")
        for line in lines:
            if line not in (self._printed_actions or ()):
                self._print_message(line)
        self._printed_actions = set(lines)

    def _list_fault_changes(self, report: CycleReport) -> list[dict[str, str]]:
        changes = [("fault", key, text) for key, text in report.faults.items() if self._faults.get(key) != text]
        changes += [("recovered", key, "the fault has ended.") for key in self._faults if key not in report.faults]
        return [{"event": event, "source": source, "reason": reason} for event, source, reason in changes]


def build_action_record(result: ActionResult) -> dict[str, object]:
    """Return the record of `result` in actions.jsonl."""
    action = result.action
    return {
        "event": "action",
        "kind": action.kind,
        "jobs": list(action.job_ids),
        "command": action.command,
        "reason": action.reason,
        "error": result.error,
        "is_skipped": result.is_skipped,
    }


def format_result(result: ActionResult) -> str:
    """Format `result` for the terminal."""
    if result.is_skipped:
        return f"Skipped: {result.action}"
    return f"Failed ({result.error}): {result.action}" if result.error else str(result.action)


def run_cycles_until_signal(run_cycle: Callable[[], object], interval_s: float) -> None:
    """Call `run_cycle` every `interval_s`, until SIGTERM or SIGINT arrives. A running cycle finishes first."""
    with defer_stop_signals() as received:
        while not received:
            due_s = time.monotonic() + interval_s
            run_cycle()
            while not received and (remaining_s := due_s - time.monotonic()) > 0:
                time.sleep(min(remaining_s, _SIGNAL_POLL_S))


@contextmanager
def _report_output_errors(report: CycleReport) -> Iterator[None]:
    """A full disk must not stop the control of the cap."""
    try:
        yield
    except OSError as error:
        report.faults["output"] = str(error)
