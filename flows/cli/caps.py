"""`joulery caps`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flows.cli.common import DecimalMark, Out, Seed, run_stage
from flows.cli.file_options import Columns, Unit, Where


def caps(
    sweep: Annotated[Path, Argument(metavar="SWEEP", help="A table of application, cap_w, power_w and runtime_s.")],
    at: Annotated[
        list[str] | None, Option(help="Caps to predict at, such as 175,225; or repeat it.  [default: the whole range]")
    ] = None,
    max_slowdown: Annotated[float, Option(help="The share by which runtime may grow, for the third goal.")] = 0.1,
    model: Annotated[str, Option(help="auto, spline, shape, peers or cubic.")] = "auto",
    application_column: Annotated[list[str] | None, Option(help="Repeat it if several columns make the name.")] = None,
    cap_column: Annotated[str | None, Option()] = None,
    power_column: Annotated[str | None, Option()] = None,
    energy_column: Annotated[str | None, Option(help="In place of a power column.")] = None,
    runtime_column: Annotated[str | None, Option()] = None,
    power_unit: Annotated[str, Option(help="Of caps and powers, if the file gives none: mW, W or kW.")] = "W",
    runtime_unit: Annotated[str, Option(help="If the file gives none: us, ms, s, min or h.")] = "s",
    uncapped_w: Annotated[float | None, Option(help="The cap that rows with a cap of -1 stand at.")] = None,
    decimal_mark: DecimalMark = None,
    column: Columns = None,
    where: Where = None,
    unit: Unit = None,
    out: Out = None,
    seed: Seed = 0,
) -> None:
    """Predict power and runtime at unmeasured power caps, and find each application's best cap."""
    run_stage("caps", locals() | {"at": ",".join(at) if at else None})
