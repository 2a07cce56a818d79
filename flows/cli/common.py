"""What the commands share."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flows.cli.file_options import apply_file_options

if TYPE_CHECKING:
    from flows.outputs.run import Run

FAILED_VALIDATION = 3  # the exit status; bad input has 2

Out = Annotated[
    Path | None, typer.Option(help="Directory for the results.  [default: a new one in runs/]", metavar="DIR")
]
Seed = Annotated[int, typer.Option(help="Seed of every random choice.", metavar="N")]
Site = Annotated[Path, typer.Argument(help="The site's TOML file.")]
Cache = Annotated[bool, typer.Option(help="Take the sections whose inputs have not changed from the cache.")]
DayFirst = Annotated[bool | None, typer.Option("--day-first/--month-first", help="How to read 01/02/2027.")]
TimeUnit = Annotated[str | None, typer.Option(help="Unit of numeric times: ns, us, ms, s, min, h or serial.")]
DecimalMark = Annotated[str | None, typer.Option(help="How to read 1,234 and 1.234: point or comma.")]
TimeZone = Annotated[str | None, typer.Option(help="Zone of times that have none, such as Europe/Berlin.")]


def run_stage(name: str, options: Mapping[str, Any]) -> None:
    """Run the section `name` without Prefect. `options` are a command's `locals()`: its settings, `out` and `seed`."""
    from flows import runner

    with apply_file_options(options) as settings:
        run_in_terminal(lambda: runner.run_stage(name, **settings))


def run_in_terminal(start_run: Callable[[], Run]) -> None:
    """Call `start_run` with progress bars, print its result, and exit with status 3 if it did not pass."""
    from flows.cli import terminal

    with terminal.display_progress():
        run = start_run()
    terminal.print_run(run)
    if not run.passed:
        raise typer.Exit(FAILED_VALIDATION)


def start_prefect() -> None:
    """Connect to Prefect's server if the run is to be recorded. Starting a temporary one takes seconds."""
    from flows import progress
    from flows.cli.terminal import STARTING_PREFECT

    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from flows.orchestration.connection import connect_to_server, is_history_requested

    if is_history_requested():
        progress.report_progress(STARTING_PREFECT)
        with connect_to_server():
            progress.report_progress(STARTING_PREFECT, 1)
