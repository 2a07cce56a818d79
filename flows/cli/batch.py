"""`joulery batch`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flows.cli.common import DayFirst, DecimalMark, Out, Seed, TimeUnit, TimeZone, run_stage
from flows.cli.file_options import Columns, Unit, Where


def batch(
    jobs: Annotated[Path, Argument(metavar="JOBS", help="An SWF log, Slurm's sacct output, or a table of jobs.")],
    queue: Annotated[
        Path | None, Option(help="Running and pending jobs: squeue's output, as text or JSON.", metavar="FILE")
    ] = None,
    nodes: Annotated[int | None, Option(help="The size of the machine.  [default: from an SWF header]")] = None,
    policy: Annotated[str | None, Option(help="fcfs, easy, paper, plan or recorded.  [default: plan]")] = None,
    user_policy: Annotated[str | None, Option(help="Your own, as file.py:function.")] = None,
    sweep: Annotated[Path | None, Option(help="A cap sweep. Without one, no job can be capped.")] = None,
    cap: Annotated[Path | None, Option(help="The power limit over time: time,watts.")] = None,
    cap_column: Annotated[str | None, Option(help="The column of --cap that holds the watts.")] = None,
    cap_w: Annotated[float | None, Option(help="A constant power limit.")] = None,
    catalogue: Annotated[Path | None, Option(help="Watts by job name, from `joulery attribute`.")] = None,
    calibration: Annotated[
        Path | None, Option(help="Watts and their upper bound, from `joulery calibrate`.", metavar="FILE")
    ] = None,
    shed_from: Annotated[
        str | None,
        Option(help="Start of the window to shed in: 17:00 (daily), a date, or 36h.  [default: the busiest]"),
    ] = None,
    shed_for: Annotated[str | None, Option(help="Its length, such as 4h.")] = None,
    shed_every: Annotated[str | None, Option(help="How often it comes, such as 7d.")] = None,
    shed: Annotated[bool | None, Option(help="Draw the shed curve.  [default: up to 200,000 jobs]")] = None,
    compare: Annotated[bool | None, Option(help="Run the other policies too.  [default: up to 200,000 jobs]")] = None,
    applications: Annotated[str | None, Option(help="Map job names to curves: 'vasp*=dgemm,*=cg'.")] = None,
    sweep_format: Annotated[str | None, Option(help="Such as 'energy_column=Package,runtime_unit=ms'.")] = None,
    control: Annotated[str | None, Option(help="Simulate 'joulery control', such as 'interval=10s'.")] = None,
    max_delay: Annotated[
        str | None, Option(help="How long a job may be deferred. It needs the prices of a site file.")
    ] = None,
    devices: Annotated[int, Option(help="How many of the swept devices a node has.")] = 1,
    base_w: Annotated[float, Option(help="What a busy node draws beside those devices.")] = 0.0,
    busy_w: Annotated[float | None, Option(help="What a busy node draws, with no sweep.")] = None,
    idle_w: Annotated[float | None, Option(help="What an idle node draws.")] = None,
    sleep_after: Annotated[str | None, Option(help="Idle time before a node sleeps.  [default: never]")] = None,
    sleep_w: Annotated[float | None, Option(help="What a sleeping node draws.")] = None,
    boot: Annotated[str | None, Option(help="How long it takes to boot, such as 3min.")] = None,
    boot_w: Annotated[float | None, Option(help="What it draws meanwhile.")] = None,
    node_type: Annotated[
        list[str] | None, Option(help="One for each type: name=gpu,count=8,partitions=a+b,sweep=FILE,devices=4.")
    ] = None,
    node_names: Annotated[str | None, Option(help="Such as 'n[001-064]'; exports Slurm reservations.")] = None,
    device: Annotated[str | None, Option(help="What the sweep capped, gpu or cpu; exports its power limit.")] = None,
    device_cap_w: Annotated[int | None, Option(help="The limit to export.  [default: from the policy]")] = None,
    cores_per_node: Annotated[int | None, Option(help="For SWF, which counts processors.")] = None,
    gpus_per_node: Annotated[int | None, Option(help="For jobs that share nodes by GPU.")] = None,
    shared_nodes: Annotated[bool | None, Option(help="Whether jobs share nodes.  [default: detected]")] = None,
    default_limit: Annotated[str | None, Option(help="The time limit of jobs that have none.")] = None,
    energy_weight: Annotated[float | None, Option(help="For plan: higher saves more energy.  [default: 0.4]")] = None,
    solves: Annotated[int | None, Option(help="Decisions that plan puts to its model.  [default: 10]")] = None,
    solve_time_limit: Annotated[float | None, Option(help="Seconds for each.  [default: 2]")] = None,
    backfill_depth: Annotated[int | None, Option(help="Jobs that easy and paper look at.  [default: 10000]")] = None,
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
    """Replay a job log under a power limit, and show what shedding power costs in waiting."""
    run_stage("batch", locals())
