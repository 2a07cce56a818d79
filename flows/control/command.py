"""The three modes of `joulery control`: run, set up and remove."""

import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from flows.control.controller import Controller
from flows.control.limit import LimitSource
from flows.control.lock import acquire_cluster_lock, get_cluster_name
from flows.control.loop import ControlLoop, Printer, build_action_record, format_result, run_cycles_until_signal
from flows.control.output import ControlOutput, replace_file
from flows.control.power_model import PowerModel, select_device
from flows.control.site import ControlledSite, read_controlled_site
from flows.control.slurm.actions import apply_actions
from flows.control.slurm.commands import CommandRunner, run_command
from flows.control.slurm.queries import read_cluster_state, read_configuration
from flows.control.slurm.reconcile import plan_removal
from flows.control.slurm.setup_files import SetupSettings, build_setup_files
from flows.control.state import ControlState, read_state
from flows.control.systemd import UNIT_FILE, render_unit
from flows.errors import InputError, wrap_input_errors
from flows.site.overrides import parse_overrides

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DRY_RUN_NOTICE = "Dry run: nothing is changed. Add --apply to run these commands, whose times are in UTC."


class ControlOptions(NamedTuple):
    """The options of `joulery control`.

    Attributes:
        site_path: The site file.
        assignments: The KEY=VALUE of each --set.
        should_apply: False selects a dry run.
        is_single_cycle: Whether to stop after one cycle.
        output_directory: For the state, the log and the metrics. By default, the cluster's in XDG_STATE_HOME.
        metrics_path: The Prometheus textfile, if it is not in `output_directory`.
    """

    site_path: Path
    assignments: Sequence[str] = ()
    should_apply: bool = False
    is_single_cycle: bool = False
    output_directory: Path | None = None
    metrics_path: Path | None = None

    def read_site(self) -> ControlledSite:
        """Read the site file with `assignments`."""
        return read_controlled_site(self.site_path, parse_overrides(self.assignments))

    def resolve_output_directory(self, configuration: Mapping[str, str]) -> Path:
        """Return the output directory for the cluster that has Slurm's `configuration`."""
        state_home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
        return self.output_directory or state_home / "joulery" / get_cluster_name(configuration)


def run_controller(options: ControlOptions, print_message: Printer, run: CommandRunner = run_command) -> bool:
    """Run one cycle, or cycles until SIGTERM or SIGINT. Return False if a single cycle failed.

    Raises:
        InputError: If an input is invalid or Slurm is unavailable at the start, or another controller is running.
    """
    if options.should_apply:
        print_message = _ignore_write_errors(print_message)
    site = options.read_site()
    model = _load_model(site, print_message)
    configuration = read_configuration(run)
    directory = options.resolve_output_directory(configuration)
    with acquire_cluster_lock(configuration) if options.should_apply else nullcontext():
        controller = Controller(site, model, read_state(directory), options.is_single_cycle)
        controller.limits.read_limit(time.time())  # rejects an invalid cap file before any action
        output = ControlOutput(directory, options.metrics_path) if options.should_apply else None
        print_message(f"Controlling {get_cluster_name(configuration)}. Log: {directory}" if output else _DRY_RUN_NOTICE)
        loop = ControlLoop(controller, run, output, print_message)
        if options.is_single_cycle:
            return not loop.run_cycle().has_failed
        run_cycles_until_signal(loop.run_cycle, site.control.interval)
    print_message("Stopped. Slurm keeps the licences and reservations; --remove --apply deletes them.")
    return True


def remove_control(options: ControlOptions, print_message: Printer, run: CommandRunner = run_command) -> bool:
    """Remove all that a controller set in Slurm. Return whether every action succeeded.

    Raises:
        InputError: If the site file is invalid, Slurm is unavailable, or a controller is running.
    """
    device, configuration = select_device(options.read_site().batch), read_configuration(run)
    with acquire_cluster_lock(configuration) if options.should_apply else nullcontext():
        actions = plan_removal(read_cluster_state(run), device)
        if not options.should_apply:
            for line in (_DRY_RUN_NOTICE, *map(str, actions)):
                print_message(line)
            return True
        results = apply_actions(actions, run)
        for result in results:
            print_message(format_result(result))
        directory = options.resolve_output_directory(configuration)
        with wrap_input_errors(directory, OSError):
            output = ControlOutput(directory, options.metrics_path)
            output.append_records(time.time(), [build_action_record(result) for result in results])
            output.remove_metrics()
    if any(result.error for result in results):
        return False
    print_message("Removed. No cap is enforced now. To uninstall, also delete the lines added to slurm.conf.")
    return True


def write_setup(options: ControlOptions, directory: Path, print_message: Printer) -> None:
    """Write Slurm's configuration and the systemd unit to `directory`. Slurm is not needed.

    Raises:
        InputError: If an input is invalid, or `directory` is not writable.
    """
    site = options.read_site()
    model = _load_model(site, print_message)
    try:
        problems = list(LimitSource(site, ControlState(), model.log_zone).read_limit(time.time()).faults.values())
    except InputError as error:  # the files of the setup do not depend on the limit
        problems = [f"The controller will not start with this limit. {error}"]
    for problem in problems:
        print_message(f"Warning: {problem}")
    with wrap_input_errors(directory, OSError, ValueError):
        files = build_setup_files(_build_setup_settings(site, model, directory.resolve()))
        files[UNIT_FILE] = _render_own_unit(options)
        directory.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():  # Slurm may be running the scripts of an earlier setup
            replace_file(directory / name, text, is_durable=True, mode=0o755 if text.startswith("#!") else 0o644)
    print_message(f"Wrote {', '.join(files)} to {directory}. Review them; slurm.conf says how to install them.")


def _ignore_write_errors(print_message: Printer) -> Printer:
    """Standard output on a full disk or a closed pipe must not stop the control of the cap."""

    def try_print_message(text: str) -> None:
        with suppress(OSError):
            print_message(text)

    return try_print_message


def _load_model(site: ControlledSite, print_message: Printer) -> PowerModel:
    model = PowerModel(site.batch)
    for warning in model.warnings:
        print_message(f"Warning: {warning}")
    return model


def _build_setup_settings(site: ControlledSite, model: PowerModel, directory: Path) -> SetupSettings:
    node_count = sum(pool.node_type.count for pool in model.pools)
    hold_s = int(min(site.batch.max_delay, 2 * site.control.interval))
    return SetupSettings(model.license_total_w, max(model.max_dynamic_w), node_count, directory, model.device, hold_s)


def _render_own_unit(options: ControlOptions) -> str:
    """Render the unit that runs this installation with `options` and --apply."""
    command = [str(Path(sys.executable).with_name("joulery")), "control", str(options.site_path.resolve()), "--apply"]
    for option, path in (("--out", options.output_directory), ("--textfile", options.metrics_path)):
        command += [option, str(path.resolve())] if path else []
    command += [word for assignment in options.assignments for word in ("--set", assignment)]
    environment = [f"SLURM_CONF={conf_path}"] if (conf_path := os.environ.get("SLURM_CONF")) else []
    if (scontrol := shutil.which("scontrol")) and str(Path(scontrol).parent) not in _SYSTEM_PATH.split(":"):
        environment.append(f"PATH={Path(scontrol).parent}:{_SYSTEM_PATH}")
    return render_unit(command, environment)
