"""`joulery schedule`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flows.cli.common import DayFirst, DecimalMark, Out, Seed, TimeUnit, TimeZone, run_stage
from flows.cli.file_options import Columns, Unit, Where


def schedule(
    workflow: Annotated[
        list[Path], Argument(metavar="WORKFLOW...", help="Pegasus DAX, WfFormat, or a CSV of task,runtime_s,parents.")
    ],
    cap: Annotated[Path | None, Option(help="A table of time,watts.", metavar="FILE")] = None,
    cap_column: Annotated[str | None, Option(help="The column of --cap that holds the watts.")] = None,
    cap_w: Annotated[float | None, Option(help="A constant cap, in place of --cap.", metavar="W")] = None,
    vm_watts: Annotated[float | None, Option(help="What a VM draws while it runs a task.", metavar="W")] = None,
    catalogue: Annotated[Path | None, Option(help="In place of --vm-watts: from `joulery attribute`.")] = None,
    program: Annotated[list[str] | None, Option(help="One of it that the workflow runs.  [default: all]")] = None,
    vm_cores: Annotated[int | None, Option(help="The cores of that VM.  [default: 1]")] = None,
    vm_count: Annotated[int | None, Option(help="VMs of each size.  [default: as the cap allows]")] = None,
    vm_type: Annotated[
        list[str] | None,
        Option(help="In place of those three: name=big,watts=200,speed=2,cores=4,count=3. Repeat it for each type."),
    ] = None,
    method: Annotated[str, Option(help="plan, heft, fcfs or milp.")] = "plan",
    time_limit: Annotated[
        str | None, Option(help="For the search and the solver.  [default: 2, or 10 for milp]", metavar="S")
    ] = None,
    transfers: Annotated[bool, Option(help="Whether data takes time to move between VMs.")] = True,
    bandwidth_gbps: Annotated[float | None, Option(help="Between two VMs, in Gbit/s.  [default: 1]")] = None,
    victim: Annotated[str, Option(help="Which task a falling cap kills: youngest or oldest.")] = "youngest",
    noise: Annotated[float | None, Option(help="Spread of the replayed runtimes.  [default: 0.1]")] = None,
    replays: Annotated[int | None, Option(help="How many, with noise.  [default: 100; fewer for large inputs]")] = None,
    max_delay: Annotated[
        str | None, Option(help="How long the start may be deferred. It needs the prices of a site file.")
    ] = None,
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
    """Schedule workflows on VMs under a power cap that varies over time."""
    run_stage("workflows", locals())
