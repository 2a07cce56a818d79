"""Attribution with GPU time, on a synthetic machine whose energies are known."""

import numpy as np
import pandas as pd
import pytest

from flows import InputError, run_stage
from optim.attribution import CpuTime, Meter, Problem, Processes, attribute

PROGRAMS = ["train", "infer", "compile"]
CORE_W, GPU_W = np.array([8, 12, 15]), np.array([500, 200, 0])


def write_machine(directory, has_constant_cores=False):
    """Write 300 readings, 260 of them with all programs running. Return the settings and the expected energies."""
    rng, times_s = np.random.default_rng(0), np.arange(300)
    start_s, end_s = np.array([10, 15, 20]), np.array([280, 285, 290])
    is_alive = (times_s[:, None] >= start_s) & (times_s[:, None] < end_s)
    cores, gpus = np.repeat(rng.random((2, 60, 3)), 5, axis=1) * is_alive
    cores, gpus = (is_alive if has_constant_cores else cores) * [2, 4, 16], gpus * (GPU_W > 0)
    power_w = cores * CORE_W + gpus * GPU_W
    tables = {
        "meter": {"time": times_s, "watts": 150 + power_w.sum(axis=1) + rng.normal(0, 3, 300)},
        "processes": {"process": PROGRAMS, "program": PROGRAMS, "start": start_s, "end": end_s},
    }
    for name, usage in [("cpu", cores), ("gpu", gpus)]:
        row, column = usage.nonzero()
        tables[name] = {"time": row, "process": np.take(PROGRAMS, column), f"{name}_seconds": usage[row, column]}
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(directory / f"{name}.csv", index=False)
    return {name: directory / f"{name}.csv" for name in tables}, power_w.sum(axis=0)


def compute_energies_j(directory, **settings):
    table = run_stage("attribution", directory / "out", **settings).table("programs.csv")
    return table.set_index("program")["energy_j"][PROGRAMS].to_numpy()


@pytest.mark.parametrize("method", ["bayes", "regression"])
def test_cpu_and_gpu_time_recover_energies(tmp_path, method):
    settings, expected_j = write_machine(tmp_path)
    assert compute_energies_j(tmp_path, method=method, **settings) == pytest.approx(expected_j, rel=0.015)


def test_gpu_time_without_cpu_time_recovers_energies(tmp_path):
    settings, expected_j = write_machine(tmp_path, has_constant_cores=True)
    assert compute_energies_j(tmp_path, **settings | {"cpu": None}) == pytest.approx(expected_j, rel=0.015)


def test_permanent_gpu_processes_do_not_absorb_static_power():
    times_s = np.arange(60)
    gpus = np.array([0.8 * (times_s % 20 < 8), 0.25 * (times_s % 30 >= 15)])
    meter = Meter(times_s, times_s + 1, 120 + np.array([600, 400]) @ gpus)
    gpu_time = CpuTime(np.repeat([0, 1], 60), np.tile(times_s, 2), np.tile(times_s + 1, 2), gpus.ravel())
    attribution = attribute(Problem(meter, Processes(["train", "infer"], [0, 0], [60, 60]), gpu=gpu_time))
    assert attribution.static.watts == pytest.approx(120, rel=0.01)
    assert attribution.processes.energy_j == pytest.approx([24 * 480, 30 * 100], rel=0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,process,gpu_seconds\n20,train,-1\n21,train,1\n", "below zero"),
        ("time,process,gpu_seconds\n20,train,0\n21,train,0\n", "No process uses GPU time"),
        ("time,process,gpu\n20,train,1\n21,train,1\n", "gpu_seconds"),
    ],
)
def test_invalid_gpu_file_is_rejected(tmp_path, text, message):
    settings, _ = write_machine(tmp_path)
    settings["gpu"].write_text(text)
    with pytest.raises(InputError, match=message):
        compute_energies_j(tmp_path, **settings)
