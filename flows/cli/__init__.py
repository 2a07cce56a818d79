"""The `joulery` command."""

import atexit
import gc
import os
import signal
import sys

import typer

from flows.cli import (
    attribute,
    batch,
    calibrate,
    caps,
    compare,
    control,
    forecast,
    inspect,
    plan,
    record,
    schedule,
    serve,
    sweep,
)
from flows.errors import InputError, is_command_line
from flows.exhaustion import describe_exhaustion
from flows.formatting import escape_control_characters

app = typer.Typer(
    help="Plan how a data center spends its power, and prove the plan in simulation.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    plan.plan,
    plan.demo,
    plan.init,
    serve.serve,
    control.control,
    sweep.sweep,
    compare.compare,
    forecast.forecast,
    caps.caps,
    calibrate.calibrate,
    batch.batch,
    schedule.schedule,
    attribute.attribute,
    record.record,
    inspect.inspect,
):
    app.command()(command)


def _skip_final_collection() -> None:
    """Saves 0.4 s of a short command. PyTorch's Triton bindings report every uncollected object as a leak."""
    if "torch" not in sys.modules:
        gc.freeze()


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. Invalid input ends with a message and exit status 2."""
    # Exit through SystemExit, which also stops Prefect's temporary server.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Libraries load half a million long-lived objects, which the default threshold would search for cycles many times.
    gc.set_threshold(50_000)
    # Arrow's own allocator retains freed memory for each thread, which `release_free_memory` cannot release.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    atexit.register(_skip_final_collection)
    with is_command_line.set(True):
        try:
            app(arguments, prog_name="joulery")
        except InputError as error:
            typer.echo(f"Error: {escape_control_characters(str(error))}", err=True)
            sys.exit(2)
        except Exception as error:
            if not (message := describe_exhaustion(error)):
                raise
            typer.echo(f"Error: {escape_control_characters(message)}", err=True)
            sys.exit(2)
