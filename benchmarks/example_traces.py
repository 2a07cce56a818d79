"""Writes the example site's synthetic files: python -m benchmarks.example_traces"""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.random import Generator

from flows.example import PACKAGED_START_DATE

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "data" / "example"
HOUR = pd.Timedelta("1h")
START = pd.Timestamp(PACKAGED_START_DATE, tz="UTC")
DIP_START, NOW = START + 41 * HOUR, START + 43 * HOUR
LOAD_START = START - 8 * 24 * HOUR  # of the files for a site with no workloads
IDLE_W, BASE_W = 110, 90  # of a GPU node: with no job, and beside its busy GPU
# By program: (uncapped GPU watts, exponent). Runtime is proportional to (uncapped / capped watts) ** exponent.
PROGRAMS = {"train": (290, 0.45), "molecules": (240, 0.3), "render": (270, 0.6), "genomes": (170, 0.2)}
MOSAIC_W = 85


def generate_demand(rng: Generator, rate_per_s: float, step_s: int) -> pd.DataFrame:
    """Generate request counts with a daily cycle, an hourly peak and a slow drift."""
    time = pd.date_range(START, NOW, freq=f"{step_s}s", inclusive="left")
    hours = np.arange(len(time)) * step_s / 3600
    daily = 1 - 0.7 * np.cos(2 * np.pi * (hours - 4) / 24)
    hourly = 1 + 0.35 * np.exp(-(((hours % 1 * 60 - 6) / 3) ** 2))  # scheduled clients call just after the hour
    drift = np.exp(pd.Series(rng.normal(0, 0.6, len(time))).ewm(span=120).mean().clip(-0.2, 0.2))
    return pd.DataFrame({"time": time, "requests": rng.poisson(rate_per_s * step_s * daily * hourly * drift)})


def build_cap() -> pd.DataFrame:
    """Build a cap that is reduced for one hour today, and for the same hour tomorrow."""
    time = [START, DIP_START, DIP_START + HOUR, DIP_START + 24 * HOUR, DIP_START + 25 * HOUR]
    return pd.DataFrame({"time": time, "watts": [140_000, 55_000, 140_000, 55_000, 140_000]})


def build_tariff() -> dict[str, pd.DataFrame]:
    """Build the price and the carbon intensity, both with an evening peak."""
    time = pd.date_range(LOAD_START, DIP_START + 31 * HOUR, freq="30min")
    evening = np.exp(-(((time.hour + time.minute / 60 - 17.5) / 1.2) ** 2))
    return {
        "price": pd.DataFrame({"time": time, "price_per_kwh": np.round(0.14 + 0.3 * evening, 3)}),
        "carbon": pd.DataFrame({"time": time, "gco2_per_kwh": np.round(180 + 160 * evening)}),
    }


def generate_load_and_solar(rng: Generator) -> dict[str, pd.DataFrame]:
    """Generate a building's load, which is highest in the afternoon, and the output of its roof under varying cloud."""
    time = pd.date_range(LOAD_START, NOW, freq="15min", inclusive="left")
    hours, days = np.arange(len(time)) / 4 % 24, np.arange(len(time)) // 96
    load_w = (80e3 + 45e3 * np.exp(-(((hours - 15.5) / 3.5) ** 2))) * rng.normal(1, 0.02, len(time))
    solar_w = 30e3 * np.sin(np.pi * (hours - 7) / 10).clip(0) * (hours > 7) * rng.uniform(0.5, 1, days[-1] + 1)[days]
    return {
        name: pd.DataFrame({"time": time, "watts": watts.round().astype(int)})
        for name, watts in [("load", load_w), ("solar", solar_w)]
    }


def generate_sweep(rng: Generator) -> pd.DataFrame:
    """Generate each program's power and runtime at caps from 100 to 300 W."""
    rows = []
    for name, (uncapped_w, exponent) in PROGRAMS.items():
        for cap_w in range(100, 301, 25):
            power_w, noise = min(0.98 * cap_w, uncapped_w), rng.normal(1, 0.005, 2)
            rows.append((name, cap_w, *(noise * [power_w, 600 * (uncapped_w / power_w) ** exponent]).round(1)))
    return pd.DataFrame(rows, columns=["application", "cap_w", "power_w", "runtime_s"])


def generate_jobs(rng: Generator, job_count: int = 450) -> pd.DataFrame:
    """Generate a job log in the format of `sacct -P`. All jobs arrive in the first two hours of the validation."""
    submit = DIP_START - HOUR + pd.to_timedelta(np.sort(rng.integers(0, 7200, job_count)), "s")
    runtime_s = rng.lognormal(6.4, 0.5, job_count).clip(120, 1500).astype(int)
    return pd.DataFrame(
        {
            "JobIDRaw": 1000 + np.arange(job_count),
            "JobName": rng.choice(list(PROGRAMS), job_count),
            "State": "COMPLETED",
            "Submit": submit.strftime("%Y-%m-%dT%H:%M:%S"),
            "ElapsedRaw": runtime_s,
            "TimelimitRaw": np.ceil(runtime_s * rng.uniform(1.1, 1.8, job_count) / 60).astype(int),
            "NNodes": rng.choice([1, 2, 4, 8], job_count, p=[0.3, 0.3, 0.25, 0.15]),
        }
    )


def generate_meter_logs(rng: Generator, duration_s: int = 1800) -> dict[str, pd.DataFrame]:
    """Generate one node's meter log and process list. The programs run sequentially, beside a workflow's tasks."""
    above_idle_w = {name: BASE_W + uncapped_w - IDLE_W for name, (uncapped_w, _) in PROGRAMS.items()} | {
        "mosaic": MOSAIC_W
    }
    rows, watts = [], IDLE_W + rng.normal(0, 4, duration_s)
    for names in (list(PROGRAMS), ["mosaic"]):
        edges_s = rng.integers(20, 120, 60).cumsum()
        for run_index, (start_s, end_s) in enumerate(edges_s.reshape(-1, 2)[edges_s[1::2] < duration_s]):
            name = names[run_index % len(names)]
            watts[start_s:end_s] += above_idle_w[name] * rng.normal(1, 0.02)
            rows.append((100 + len(rows), name, *(START + pd.to_timedelta([start_s, end_s], "s"))))
    return {
        "meter": pd.DataFrame({"time": pd.date_range(START, periods=duration_s, freq="s"), "watts": watts.round(1)}),
        "processes": pd.DataFrame(rows, columns=["process", "program", "start", "end"]),
    }


def generate_workflow(rng: Generator, image_count: int = 120) -> pd.DataFrame:
    """Generate a mosaic: project each image, compare neighbours, fit one background, correct each image, and join."""
    indices = range(image_count)
    stages = [
        ([(f"project{i}", "") for i in indices], 1500),
        ([(f"compare{i}", f"project{i} project{(i + 1) % image_count}") for i in indices], 900),
        ([("background", " ".join(f"compare{i}" for i in indices))], 200),
        ([(f"correct{i}", f"background project{i}") for i in indices], 1000),
        ([("join", " ".join(f"correct{i}" for i in indices))], 300),
    ]
    rows = [
        (task, round(median_s * rng.lognormal(0, 0.3)), parents, 10**8)
        for tasks, median_s in stages
        for task, parents in tasks
    ]
    return pd.DataFrame(rows, columns=["task", "runtime_s", "parents", "output_bytes"])


def main() -> None:
    """Overwrite the synthetic files in data/example."""
    rng = np.random.default_rng(2027)
    tables = {
        "demand": generate_demand(rng, 35, 10),
        "edge-demand": generate_demand(rng, 40, 30),
        "cap": build_cap(),
        **build_tariff(),
    }
    tables |= {"sweep": generate_sweep(rng), "workflow": generate_workflow(rng), **generate_meter_logs(rng)}
    tables |= generate_load_and_solar(np.random.default_rng(2028))
    for name, table in tables.items():
        table.to_csv(OUTPUT_DIRECTORY / f"synthetic-{name}.csv", index=False, date_format="%Y-%m-%dT%H:%M:%SZ")
    generate_jobs(rng).to_csv(OUTPUT_DIRECTORY / "synthetic-sacct.txt", sep="|", index=False)


if __name__ == "__main__":
    main()
