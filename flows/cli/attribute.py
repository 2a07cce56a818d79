"""`joulery attribute`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flows.cli.common import DayFirst, DecimalMark, Out, Seed, TimeUnit, TimeZone, run_stage
from flows.cli.file_options import Columns, Unit, Where


def attribute(
    meter: Annotated[Path, Argument(metavar="METER", help="Watts or an energy counter over time.")],
    processes: Annotated[Path, Argument(metavar="PROCESSES", help="process,program,start,end.")],
    cpu: Annotated[Path | None, Option(help="time,process,cpu_seconds.", metavar="FILE")] = None,
    gpu: Annotated[Path | None, Option(help="time,process,gpu_seconds.", metavar="FILE")] = None,
    static_watts: Annotated[float | None, Option(help="Idle power.  [default: estimated]", metavar="W")] = None,
    method: Annotated[
        str, Option(help="bayes, frontier, regression, cpu-share, equal-share or catalogue.", metavar="NAME")
    ] = "bayes",
    lag: Annotated[str | None, Option(help="How late the meter is, such as 2s.  [default: estimated]")] = None,
    catalogue: Annotated[Path | None, Option(help="program,watts, for that method.", metavar="FILE")] = None,
    step: Annotated[str | None, Option(help="Period of the tables over time, such as 5min.")] = None,
    time_limit: Annotated[str, Option(help="For each LP of frontier.")] = "60s",
    meter_column: Annotated[str | None, Option(help="The column or metric that holds the readings.")] = None,
    max_gap: Annotated[str | None, Option(help="The longest that a reading holds.  [default: 5 steps]")] = None,
    counter_range_j: Annotated[float | None, Option(help="Where the energy counter wraps.", metavar="J")] = None,
    cpu_rows: Annotated[str | None, Option(help="What a row of --cpu holds: intervals or totals.")] = None,
    gpu_rows: Annotated[str | None, Option(help="The same for --gpu.")] = None,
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
    """Split one meter's energy between processes and programs."""
    run_stage("attribution", locals())
