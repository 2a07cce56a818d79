"""Inputs of the calibration benchmarks: synthetic sites with hidden watts, and the SURF trace."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from forecast.site_power import MeterReadings

BASE_W, IDLE_W = 3000.0, 90.0


class Site(NamedTuple):
    """A job frame, its meter and its node count. A synthetic frame has each job's hidden watts per node in `true_w`."""

    jobs: pd.DataFrame
    readings: MeterReadings
    node_count: int


def generate_site(
    seed: int,
    *,
    days: float = 14,
    job_count: int = 4000,
    user_count: int = 12,
    name_count: int = 30,
    name_spread_w: float = 0.0,
    job_spread_w: float = 0.0,
    noise: float = 0.01,
    step_s: float = 60,
    clock_offset_s: float = 0.0,
    dropout_rate: float = 0.0,
    is_instantaneous: bool = False,
) -> Site:
    """Generate a synthetic site with a daily cycle. The meter is computed independently of the model's sampling."""
    generator, span_s = np.random.default_rng(seed), days * 86400
    start_s = generator.uniform(0, span_s, job_count)
    start_s = np.sort(start_s + 6000 * np.sin(2 * np.pi * start_s / 86400))
    end_s = start_s + np.minimum(generator.lognormal(7.8, 1.1, job_count), 86400)
    nodes = 2 ** generator.integers(0, 4, job_count)
    users, names = (
        generator.choice(count, job_count, p=(weights := np.arange(1, count + 1) ** -0.8) / weights.sum())
        for count in (user_count, name_count)
    )
    true_w = generator.uniform(200, 500, user_count)[users] + generator.normal(0, name_spread_w, name_count)[names]
    true_w += generator.normal(0, job_spread_w, job_count)
    order = np.argsort(event_s := np.concatenate([start_s, end_s]))
    event_s = np.append(-1.0, event_s[order])
    node_count = int(np.concatenate([nodes, -nodes])[order].cumsum().max())
    step_w = nodes * (true_w - IDLE_W)
    power_w = np.append(0.0, np.concatenate([step_w, -step_w])[order].cumsum())
    edge_s = np.arange(0, span_s + step_s / 2, step_s)
    if is_instantaneous:
        watts = power_w[np.searchsorted(event_s, edge_s[1:], side="right") - 1]
    else:
        energy_j = np.append(0.0, (power_w[:-1] * np.diff(event_s)).cumsum())
        watts = np.diff(np.interp(edge_s, event_s, energy_j)) / step_s
    watts = (watts + BASE_W + node_count * IDLE_W) * generator.normal(1, noise, len(watts))
    watts[np.repeat(generator.random(len(watts) // 10 + 1) < dropout_rate, 10)[: len(watts)]] = 0.0
    jobs = pd.DataFrame({"start_s": start_s, "end_s": end_s, "nodes": nodes, "true_w": true_w})
    jobs["user"], jobs["name"] = np.char.add("user", users.astype(str)), np.char.add("name", names.astype(str))
    edge_s += clock_offset_s
    return Site(jobs, MeterReadings(edge_s[1:] if is_instantaneous else edge_s[:-1], edge_s[1:], watts), node_count)


def read_surf_site(data_directory: Path) -> Site:
    """Read the SURF trace, whose submission times serve as start times."""
    log = pd.read_csv(data_directory / "jobs" / "surf_2022_jobs.csv.gz")
    meter = pd.read_csv(data_directory / "meter" / "surf_2022_power.csv.gz")
    jobs = log.assign(start_s=log["submit_s"], end_s=log["submit_s"] + log["runtime_s"], utilization=log["cpu_util"])
    time_s = meter["time"].to_numpy()
    return Site(jobs, MeterReadings(time_s, time_s, meter["watts"].to_numpy()), 277)


def split_readings(readings: MeterReadings) -> tuple[MeterReadings, MeterReadings]:
    """Return the earlier and the later half of `readings`."""
    return readings.select(slice(len(readings) // 2)), readings.select(slice(len(readings) // 2, None))
