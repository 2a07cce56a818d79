"""`joulery calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flows.cli.common import DayFirst, DecimalMark, Out, Seed, TimeUnit, TimeZone, run_stage
from flows.cli.file_options import Columns, Unit, Where


def calibrate(
    jobs: Annotated[Path, Argument(metavar="JOBS", help="An SWF log, Slurm's sacct output, or a table of jobs.")],
    meter: Annotated[Path, Argument(metavar="METER", help="Watts or an energy counter over time.")],
    nodes: Annotated[int | None, Option(help="The nodes behind the meter.  [default: from an SWF header]")] = None,
    coverage: Annotated[float, Option(help="The fraction of readings that the upper bound covers.")] = 0.99,
    clock_offset: Annotated[
        str | None, Option(help="The meter's time less the log's, such as -90s.  [default: estimated]")
    ] = None,
    cores_per_node: Annotated[int | None, Option(help="The cores of a node.  [default: from the log]")] = None,
    gpus_per_node: Annotated[int | None, Option(help="The GPUs of a node.  [default: from the log]")] = None,
    shared_nodes: Annotated[bool | None, Option(help="Whether jobs share nodes.  [default: detected]")] = None,
    meter_column: Annotated[str | None, Option(help="The column or metric that holds the readings.")] = None,
    max_gap: Annotated[str | None, Option(help="The longest that a reading holds.  [default: 5 steps]")] = None,
    counter_range_j: Annotated[float | None, Option(help="Where the energy counter wraps.", metavar="J")] = None,
    day_first: DayFirst = None,
    time_unit: TimeUnit = None,
    time_zone: TimeZone = None,
    decimal_mark: DecimalMark = None,
    column: Columns = None,
    where: Where = None,
    unit: Unit = None,
    out: Out = None,
    seed: Seed = 0,
) -> None:
    """Fit a power model to a job log and the site's meter, and measure its error."""
    run_stage("calibration", locals())
