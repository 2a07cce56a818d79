"""`joulery control`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from flows.cli.common import Site
from flows.errors import InputError

FAILED_ACTION = 1  # the exit status


def control(
    site: Site,
    setup: Annotated[
        Path | None, Option(help="Write Slurm's configuration and a systemd unit to review, and exit.", metavar="DIR")
    ] = None,
    apply: Annotated[bool, Option("--apply", help="Change Slurm. Without it, only print the actions.")] = False,
    interval: Annotated[str | None, Option(help="Between cycles, from 1s.  [default: the site's, or 10s]")] = None,
    once: Annotated[bool, Option("--once", help="Run one cycle.")] = False,
    remove: Annotated[bool, Option("--remove", help="Remove all that the controller set in Slurm, and exit.")] = False,
    out: Annotated[
        Path | None,
        Option(help="Directory for the state and the log.  [default: ~/.local/state/joulery/CLUSTER]", metavar="DIR"),
    ] = None,
    textfile: Annotated[Path | None, Option(help="Prometheus metrics.  [default: in --out]", metavar="FILE")] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", help="Override a key, such as batch.cap_w=50000. Repeatable.", metavar="KEY=VALUE"),
    ] = None,
) -> None:
    """Hold a Slurm cluster to the site's power limit."""
    from flows.control import command
    from flows.formatting import escape_control_characters

    if setup and (apply or once or remove):
        raise InputError("--setup only writes files. Use --apply, --once and --remove in another command.")

    def print_message(text: str) -> None:
        typer.echo(escape_control_characters(text))

    assignments = [*(assignments or []), *([f"batch.control.interval={interval}"] if interval is not None else [])]
    options = command.ControlOptions(site, assignments, apply, once, out and out.expanduser(), textfile)
    if setup:
        command.write_setup(options, setup.expanduser(), print_message)
    elif not (command.remove_control if remove else command.run_controller)(options, print_message):
        raise typer.Exit(FAILED_ACTION)
