"""Seeded synthetic inputs of any size. None comes from a real site."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from numpy.random import Generator

from benchmarks.attribution_cases import Case
from joulery_values.units import DAY_S
from optim.workflow import Workflow
from simcore.steps import StepPower

START = "2026-01-05"


def write_csv(path: Path, **columns: object) -> str:
    """Write `columns` to `path`, and return the file's name."""
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))
    return path.name


def generate_demand(rng: Generator, steps: int, step_s: int, rate_per_s: float) -> np.ndarray:
    """Generate counts with a daily and a quarter-hourly cycle, a slow drift and short bursts."""
    times_s = np.arange(steps) * step_s
    cycles = (1 + 0.4 * np.sin(2 * np.pi * times_s / DAY_S)) * (1 + 0.2 * np.sin(2 * np.pi * times_s / 900))
    drift = pd.Series(rng.normal(0, 1, steps + 500)).ewm(span=200).mean().to_numpy()[500:]
    bursts = np.convolve(rng.random(steps) < 1 / 400, 0.8 ** np.arange(20))[:steps]
    return rng.poisson(rate_per_s * step_s * cycles * np.exp(drift) * (1 + 0.5 * bursts))


def write_demand(path: Path, rng: Generator, steps: int, step_s: int, rate_per_s: float, series: int = 1) -> str:
    """Write a demand trace of `series` series, and return the file's name."""
    return write_csv(
        path,
        time=np.tile(np.datetime64(START, "s") + np.arange(steps) * step_s, series),
        series=np.repeat([f"service{index}" for index in range(series)], steps),
        requests=np.concatenate([generate_demand(rng, steps, step_s, rate_per_s) for _ in range(series)]),
    )


def write_requests(path: Path, rng: Generator, rows: int) -> str:
    """Write a log with one row for each request, at about 100 a second, and return the file's name."""
    times_ms = rng.exponential(10, rows).cumsum().astype(int)
    return write_csv(path, timestamp=np.datetime64(START, "ms") + times_ms, bytes=rng.integers(100, 9999, rows))


def write_load_and_price(directory: Path, rng: Generator, days: int, step_s: int) -> dict[str, object]:
    """Write a load of about 500 kW and hourly prices that peak twice a day, and return their names by settings key."""
    start, step_count, hours = np.datetime64(START, "s"), int(days * DAY_S // step_s), np.arange(24 * (days + 2))
    watts = generate_demand(rng, step_count, step_s, 5e5 / step_s)
    prices = 0.12 - 0.05 * np.cos(2 * np.pi * hours / 12) + rng.normal(0, 0.02, len(hours))
    return {
        "load": write_csv(directory / "load.csv", time=start + np.arange(step_count) * step_s, watts=watts),
        "price": write_csv(directory / "price.csv", time=start + hours * 3600, price=prices.round(4)),
    }


def write_sweep(path: Path, rng: Generator, applications: int) -> str:
    """Write a cap sweep, and return the file's name. Runtime follows a power law in uncapped / capped watts."""
    caps_w, shape = np.arange(100.0, 301, 25), (applications, 1)
    uncapped_w, exponent = rng.uniform(140, 300, shape), rng.uniform(0.2, 0.7, shape)
    power_w = np.minimum(0.98 * caps_w, uncapped_w)
    runtime_s = rng.lognormal(5, 1, shape) * (uncapped_w / power_w) ** exponent
    power_w, runtime_s = (
        (values * rng.normal(1, 0.01, values.shape)).round(2).ravel() for values in (power_w, runtime_s)
    )
    names = np.repeat([f"app{index}" for index in range(applications)], len(caps_w))
    return write_csv(path, application=names, cap_w=np.tile(caps_w, applications), power_w=power_w, runtime_s=runtime_s)


def write_job_log(path: Path, rng: Generator, jobs: int, nodes: int, load: float, widths: int) -> float:
    """Write an SWF log of jobs on 1, 2, 4, ... nodes, in `widths` sizes, and return the last submission time."""
    sizes = 2 ** np.minimum(rng.geometric(0.35, jobs) - 1, widths - 1)
    runtime_s = rng.lognormal(7, 1.5, jobs).clip(1, DAY_S).round()
    submit_s = rng.exponential((sizes * runtime_s).mean() / nodes / load, jobs).cumsum()
    fields = np.full((jobs, 18), -1)
    limit_s, users = runtime_s * rng.uniform(1.1, 5, jobs) + 60, rng.integers(1, 500, jobs)
    fields[:, [0, 1, 3, 4, 8, 11]] = np.c_[np.arange(jobs), submit_s, runtime_s, sizes, limit_s, users]
    pd.DataFrame(fields).to_csv(path, sep=" ", header=False, index=False)
    return submit_s[-1]


def build_daily_dip_cap(high_w: float, low_w: float, until_s: float) -> StepPower:
    """Build a cap that is `low_w` from hour 17 to hour 21 of each day, and otherwise `high_w`."""
    edges_s = (np.arange(0, until_s, DAY_S)[:, None] + [17 * 3600, 21 * 3600]).ravel()
    return StepPower(np.r_[0, edges_s], np.resize([high_w, low_w], len(edges_s) + 1))


def build_middle_dip_cap(high_w: float, span_s: float) -> StepPower:
    """Build a cap of `high_w` that is halved for the middle third of `span_s`."""
    return StepPower([0, span_s / 3, 2 * span_s / 3], [high_w, high_w / 2, high_w])


def write_cap(path: Path, cap: StepPower) -> str:
    """Write `cap`, and return the file's name."""
    return write_csv(path, time=cap.times_s, watts=cap.watts)


def generate_layered_workflow(rng: Generator, tasks: int, width: int, parents: int) -> Workflow:
    """Generate layers of `width` tasks. Each task depends on up to `parents` tasks of the previous layer."""
    child = np.repeat(np.arange(width, tasks), parents)
    pairs = np.unique(np.c_[(child // width - 1) * width + rng.integers(0, width, len(child)), child], axis=0)
    edges = np.c_[pairs, rng.uniform(0, 5e8, tasks)[pairs[:, 0]]]
    return Workflow((f"t{index}" for index in range(tasks)), rng.lognormal(2.5, 0.8, tasks).round(2), edges)


def write_workflow(path: Path, workflow: Workflow) -> str:
    """Write `workflow` as CSV, and return the file's name."""
    names, output_bytes = np.array(workflow.names), np.zeros(len(workflow), int)
    output_bytes[workflow.parent] = workflow.size_bytes
    parents = pd.Series(names[workflow.parent]).groupby(workflow.child).agg(" ".join)
    parent_lists = parents.reindex(range(len(names)), fill_value="")
    return write_csv(path, task=names, runtime_s=workflow.runtime_s, parents=parent_lists, output_bytes=output_bytes)


def write_attribution(directory: Path, case: Case) -> dict[str, str]:
    """Write the meter log, process list and CPU times of `case`, and return their names by settings key."""
    meter, processes, cpu = case.problem.meter, case.problem.processes, case.problem.cpu
    tables = {
        "meter": {"time": meter.start_s, "watts": meter.watts.round(3)},
        "processes": {
            "process": np.arange(len(processes)),
            "program": processes.program,
            "start": processes.start_s,
            "end": processes.end_s,
        },
        "cpu": {"time": cpu.start_s, "process": cpu.process, "cpu_seconds": cpu.cpu_s.round(3)},
    }
    return {name: write_csv(directory / f"{name}.csv", **columns) for name, columns in tables.items()}
