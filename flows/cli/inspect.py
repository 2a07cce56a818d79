"""`joulery inspect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from flows.cli.common import DayFirst, DecimalMark, TimeUnit, TimeZone
from flows.cli.file_options import Columns, Unit, Where, apply_file_options

_FORMATS = "demand, cap, price, carbon, pue, sweep, meter, processes, cpu, gpu, catalogue, jobs, workflow or topology"


def inspect(
    path: Annotated[Path, Argument(metavar="FILE", help="Any file that Joulery reads.")],
    format: Annotated[str | None, Option(help=f"{_FORMATS}.  [default: detected]", metavar="NAME")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    column: Columns = None,
    where: Where = None,
    unit: Unit = None,
    day_first: DayFirst = None,
    time_unit: TimeUnit = None,
    time_zone: TimeZone = None,
    decimal_mark: DecimalMark = None,
    step: Annotated[str | None, Option(help="Demand: such as 1s or 5min.")] = None,
    until: Annotated[str | None, Option(help="Demand: ignore the trace from this time on.")] = None,
    rows: Annotated[str | None, Option(help="Demand: counts, rates, totals or requests.")] = None,
    time_column: Annotated[str | None, Option(help="Demand.")] = None,
    value_column: Annotated[list[str] | None, Option(help="Demand: repeat it for several.")] = None,
    series_column: Annotated[str | None, Option(help="Demand.")] = None,
    application_column: Annotated[list[str] | None, Option(help="Sweep: repeat it for several.")] = None,
    cap_column: Annotated[str | None, Option(help="Sweep, or cap.")] = None,
    power_column: Annotated[str | None, Option(help="Sweep.")] = None,
    energy_column: Annotated[str | None, Option(help="Sweep.")] = None,
    runtime_column: Annotated[str | None, Option(help="Sweep.")] = None,
    power_unit: Annotated[str | None, Option(help="Sweep: mW, W or kW.")] = None,
    runtime_unit: Annotated[str | None, Option(help="Sweep: us, ms, s, min or h.")] = None,
    uncapped_w: Annotated[float | None, Option(help="Sweep: the cap that rows with a cap of -1 stand at.")] = None,
    meter_column: Annotated[str | None, Option(help="Meter: the column or metric of the readings.")] = None,
    max_gap: Annotated[str | None, Option(help="Meter: the longest that a reading holds.")] = None,
    counter_range_j: Annotated[float | None, Option(help="Meter: where the energy counter wraps.")] = None,
    cpu_rows: Annotated[str | None, Option(help="CPU time: intervals or totals.")] = None,
    price_column: Annotated[str | None, Option(help="Prices.")] = None,
    price_unit: Annotated[str | None, Option(help="Prices: such as EUR/MWh.")] = None,
    carbon_column: Annotated[str | None, Option(help="Carbon.")] = None,
    carbon_unit: Annotated[str | None, Option(help="Carbon: such as lb/MWh.")] = None,
    nodes: Annotated[int | None, Option(help="Jobs: the size of the machine.", min=1)] = None,
    cores_per_node: Annotated[int | None, Option(help="Jobs: for SWF, which counts processors.")] = None,
    default_limit: Annotated[str | None, Option(help="Jobs: the time limit of those that have none.")] = None,
) -> None:
    """Show how a file is parsed: its format, columns, units, time range, step, gaps and dropped rows."""
    options = {key: value for key, value in locals().items() if key != "as_json"}
    import json
    from dataclasses import asdict

    from flows.formatting import escape_control_characters
    from flows.inspection import inspect_file
    from flows.inspection.result import format_inspection

    with apply_file_options(options) as settings:
        inspection = inspect_file(**settings)
    echo(
        json.dumps(asdict(inspection), indent=2)
        if as_json
        else escape_control_characters(format_inspection(inspection))
    )
