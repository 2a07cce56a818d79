"""`joulery compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from flows.cli.common import Out


def compare(
    runs: Annotated[
        list[Path], Argument(help="2 to 10 run directories. The first is the reference.", metavar="RUN RUN...")
    ],
    out: Out = None,
) -> None:
    """Show finished runs side by side, with the settings that differ."""
    from flows.cli.terminal import print_run
    from flows.comparison.command import compare_runs

    print_run(compare_runs(*runs, out=out), max_rows=None)
