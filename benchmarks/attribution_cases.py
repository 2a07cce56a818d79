"""Synthetic attribution cases with known answers, in the four families of the reference cases.

The two "real" families add up measured solo runs of the NAS CPU benchmarks. The public data has no solo GPU runs,
so `real-mixed` has synthetic runs with the lengths, ramps, bursts and ripple that its reference meter shows.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.common import get_shared_path
from optim.attribution.problem import CpuTime, Floats, Meter, Problem, Processes

FAMILIES = ("real-mixed", "real-cpu-scaled", "synth-phases", "synth-oneoff")
SOLO_RUNS_PATH = "data/meter/grid5000/solo_cpu"


class Run(NamedTuple):
    """One process's power above idle and its busy cores."""

    program: str
    watts: Floats  # by second
    cores: Floats


class Case(NamedTuple):
    """An attribution problem, with its true static power and the true energy of each process."""

    problem: Problem  # with CPU time, and with neither static power nor the lag
    static_w: float
    truth_j: Floats

    def compute_error_percent(self, energy_j: Floats) -> float:
        """Return the sum of the absolute errors of `energy_j`, as a percentage of the true total."""
        return float(100 * np.abs(energy_j - self.truth_j).sum() / self.truth_j.sum())


def load_reference_case(family: str) -> Case:
    """Read the reference case of `family`."""
    directory = get_shared_path("reference/attribution", family)
    meter, processes, cpu, truth = (
        pd.read_csv(directory / f"{name}.csv") for name in ("meter", "processes", "cpu", "truth")
    )
    problem = Problem(
        Meter.from_readings(meter["time"], meter["watts"]),
        Processes(processes["program"], processes["start"], processes["end"]),
        CpuTime(
            pd.Index(processes["process"]).get_indexer(cpu["process"]), cpu["time"], cpu["time"] + 1, cpu["cpu_seconds"]
        ),
    )
    return Case(problem, float((directory / "NOTE.txt").read_text().split()[1]), truth["joules"].to_numpy())


def generate_case(
    family: str, seed: int, duration_s: int = 1200, process_count: int | None = None, mean_life_s: float = 110
) -> Case:
    """Generate a case of `family`, sampled at 1 Hz."""
    rng = np.random.default_rng([seed, FAMILIES.index(family)])
    if family.startswith("real"):
        process_count = process_count or (45 if family == "real-mixed" else 145)
        runs = [
            _sample_mixed_run(rng) if family == "real-mixed" else _sample_scaled_run(rng) for _ in range(process_count)
        ]
        static_w, idle = 1173.0, _load_solo_runs()["cpu-idle.sh"]
        noise_w = np.concatenate([idle[index] for index in rng.integers(len(idle), size=duration_s // 50 + 1)])[
            :duration_s
        ]
    else:
        runs = list(_generate_synthetic_runs(rng, family, process_count or 100, mean_life_s, duration_s // 2))
        static_w, noise_w = 60.0, rng.normal(0, 1, duration_s)
    lengths = np.array([len(run.watts) for run in runs])
    starts = rng.integers(10, duration_s - 10 - lengths)
    times = np.concatenate([start + np.arange(length) for start, length in zip(starts, lengths, strict=True)])
    watts = static_w + noise_w + np.bincount(times, np.concatenate([run.watts for run in runs]), duration_s)
    problem = Problem(
        Meter.from_readings(np.arange(duration_s), watts),
        Processes([run.program for run in runs], starts, starts + lengths),
        CpuTime(
            np.repeat(np.arange(len(runs)), lengths), times, times + 1, np.concatenate([run.cores for run in runs])
        ),
    )
    return Case(problem, static_w, np.array([run.watts.sum() for run in runs]))


@cache
def _load_solo_runs() -> dict[str, list[Floats]]:
    """Return the watts of each measured run by program, minus the idle power that precedes it."""
    meter = pd.read_csv(get_shared_path(SOLO_RUNS_PATH, "g5k_metrics.csv")).dropna(subset="wattmetre_power_watt")
    times, watts = meter["timestamp_sec"].to_numpy(), meter["wattmetre_power_watt"].to_numpy()
    runs: dict[str, list[Floats]] = {}
    for run in pd.read_csv(get_shared_path(SOLO_RUNS_PATH, "processes.csv")).itertuples():
        idle_w = watts[(times > run.start - 22) & (times < run.start - 2)].mean()
        runs.setdefault(run.program, []).append(watts[(times > run.start - 1) & (times < run.end)] - idle_w)
    return runs


def _sample_scaled_run(rng: np.random.Generator, width: float | None = None) -> Run:
    program = str(rng.choice(["cpu-ep.D", "cpu-lu.C", "cpu-mg.D"]))
    runs, width = _load_solo_runs()[program], width or rng.uniform(0.1, 1)
    watts = np.maximum(runs[rng.integers(len(runs))], 0) * width
    return Run(program, watts, np.full(len(watts), 40 * width))


def _sample_mixed_run(rng: np.random.Generator) -> Run:
    if rng.random() < 0.5:
        return _sample_scaled_run(rng, 1.0)
    program = str(rng.choice(["gpu-ep.E", "gpu-lu.D", "gpu-mg.D"]))
    setup_s = 3 + rng.exponential(4) + 20 * (rng.random() < 0.1)
    # Each breakpoint is (seconds since the previous one, watts).
    breakpoints = {
        "gpu-ep.E": [(setup_s, 40), (2, 1650), (rng.normal(60, 1), 1900), (3, 0)],
        "gpu-lu.D": [(setup_s, 40), (2, 1020), (40, 1130), (rng.normal(156, 1), 1160), (3, 0)],
        "gpu-mg.D": [(setup_s, 35), (rng.normal(120, 2), 55), (5, 250), (6, 300), (3, 1550), (12, 1600), (6, 0)],
    }[program]
    steps_s, levels_w = np.array([(0, 10), *breakpoints]).T
    times = np.arange(int(steps_s.sum()) + 2)
    ripple = 0.025 * np.cos(np.pi * times * rng.uniform(0.97, 1)) + rng.normal(0, 0.01, len(times))
    watts = np.interp(times, np.cumsum(steps_s), levels_w) * (rng.normal(1, 0.02) + ripple)
    return Run(program, watts, np.full(len(watts), 8.0))


def _generate_synthetic_runs(
    rng: np.random.Generator, family: str, process_count: int, mean_life_s: float, max_life_s: int
) -> Iterator[Run]:
    per_core_w, widths = rng.uniform(5, 15, 8), rng.uniform(0.2, 1.5, 8)
    for index in range(process_count):
        length = int(np.clip(rng.exponential(mean_life_s), 5, max_life_s))
        if family == "synth-oneoff":
            watts = np.full(length, rng.lognormal(np.log(8.9), 0.5))
            yield Run(f"job{index}", watts, watts / rng.lognormal(np.log(10.7), 0.42))
        else:
            program, phase = rng.integers(8), np.cumsum(rng.random(length) < 1 / 30)
            cores = widths[program] * rng.lognormal(-0.18, 0.6, phase[-1] + 1)[phase]
            yield Run(f"prog{program}", cores * per_core_w[program] * rng.lognormal(0, 0.12), cores)
