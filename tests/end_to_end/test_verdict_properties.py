"""Random synthetic sites, whose verdicts a checker repeats from the exports and the CSV files alone."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from flows.run_config import configure_site_run
from flows.runner import execute_run

NOW = pd.Timestamp("2026-05-04T12:00:00Z")
NODE_COUNT, BUSY_W, IDLE_W = 8, 400, 100
CAP_FACTORS = (3.0, 1.0, 0.75, 0.4)
TOLERANCE = 1 + 1e-6
SERVICES = """[services]
demand = "demand.csv"
fat_tree_k = 4
model = "moving-average"
policies = ["plan"]
context = 20
horizon = 10
solver_time_limit = 0
timers = { server_s = [0, 0, 3], card_s = [0, 0, 0, 3], port_s = 0 }
"""


class RandomSite(NamedTuple):
    text: str
    pue: float
    window_s: int
    cap_times_s: np.ndarray  # from now
    cap_w: np.ndarray
    running_nodes: int
    running_end_s: int


def format_times(times_s):
    return (NOW + pd.to_timedelta(np.asarray(times_s), "s")).strftime("%Y-%m-%dT%H:%M:%S")


def generate_site(directory, seed):
    rng = np.random.default_rng(seed)
    pue, window_s, has_services = rng.choice([1.0, 1.3]), rng.choice([0, 0, 300, 900]), seed % 2
    runtime_s = rng.integers(60, 900, 15)
    submit_s = np.r_[-rng.integers(1000, 3 * 3600, 14), -runtime_s[-1]]  # the last job ends now
    jobs = pd.DataFrame({"JobID": range(15), "State": "COMPLETED", "Submit": format_times(submit_s)}).assign(
        Start=format_times(submit_s), ElapsedRaw=runtime_s, TimelimitRaw=20, NNodes=rng.integers(1, 5, 15)
    )
    running_nodes, limit_min = rng.choice([0, 0, 3, 6]), rng.choice([30, 600])
    if running_nodes:
        jobs.loc[15] = [15, "RUNNING", *format_times([-600, -600]), 600, limit_min, running_nodes]
    jobs.to_csv(directory / "jobs.txt", sep="|", index=False)
    text = f'[power]\ncap = "cap.csv"\ntime_zone = "UTC"\npue = {pue}\ncap_window = {window_s}\nplan_for = "6h"\n'
    text += f'[batch]\njobs = "jobs.txt"\ntime_zone = "UTC"\nnode_names = "n[1-{NODE_COUNT}]"\n'
    text += f"busy_w = {BUSY_W}\nidle_w = {IDLE_W}\ncompare = false\nshed = false\n"
    if has_services:
        counts = rng.poisson(rng.uniform(60, 400), 180)
        counts[-rng.integers(1, 10) :] *= rng.choice([1, 1, 4])  # a surge that no forecast has seen
        times = format_times(60 * np.arange(-180, 0)) + "Z"
        pd.DataFrame({"time": times, "requests": counts}).to_csv(directory / "demand.csv", index=False)
        text += f'{SERVICES}validate_last = "{rng.choice([10, 20])}min"\n'
    if rng.random() < 0.5:
        (directory / "tasks.csv").write_text("task,runtime_s,parents\n" + "".join(f"t{n},90,\n" for n in range(8)))
        text += '[workflows]\nworkflow = "tasks.csv"\nvm_watts = 150\nmethod = "heft"\nreplays = 3\n'
    cap_times_s = np.r_[-4 * 3600, np.unique(rng.integers(-3 * 3600, 5 * 3600, 4))]
    cap_w = pue * (4500 * has_services + rng.uniform(1200, 4200, len(cap_times_s)))
    return RandomSite(text, pue, window_s, cap_times_s, cap_w, running_nodes, 60 * limit_min - 600)


def sample_steps(times_s, values, at_s):
    return np.asarray(values)[np.searchsorted(times_s, at_s, "right") - 1]


def exceeds_cap(times_s, power_w, cap_w, window_s):
    """Each row holds until the next. A window is tried at every step and every second."""
    times_s, excess_w = np.asarray(times_s), np.asarray(power_w - TOLERANCE * cap_w)[:-1]
    if not window_s:
        return bool((excess_w > 0).any())
    excess_j = np.r_[0, np.cumsum(excess_w * np.diff(times_s))]
    starts_s = np.r_[times_s, times_s - window_s, np.arange(times_s[-1])].clip(0, times_s[-1] - window_s)
    return bool((np.interp(starts_s + window_s, times_s, excess_j) > np.interp(starts_s, times_s, excess_j)).any())


def compute_exported_batch_w(site, script, times_s):
    """The most that Slurm can draw under the script, if the running job holds reserved nodes."""
    reserved = np.zeros(len(times_s), int)
    for start, end, nodes in re.findall(r"^reserve (\S+) (\S+) (\S+)", script, re.MULTILINE):
        start_s, end_s = ((pd.Timestamp(time, tz="UTC") - NOW).total_seconds() for time in (start, end))
        reserved[(start_s <= times_s) & (times_s < end_s)] = NODE_COUNT + 1 - int(re.search(r"\d+", nodes)[0])
    running = np.where(times_s < site.running_end_s, site.running_nodes, 0)
    busy = NODE_COUNT - reserved + np.minimum(running, reserved)
    return busy * BUSY_W + (NODE_COUNT - busy) * IDLE_W


def check_run(directory, site, cap_w):
    """Return whether the plan in `directory` may pass."""

    def read_table(name):
        return pd.read_csv(directory / name, float_precision="round_trip")

    power, upper, horizon = map(read_table, ["power.csv", "power/upper.csv", "power/horizon.csv"])
    origin_s = (pd.Timestamp(read_table("power/allotted.csv")["start"][0]) - NOW).total_seconds()
    columns = power.columns.intersection(["services_w", "workflows_w", "batch_w"])
    total_w = site.pue * power[columns].sum(axis=1)
    expected_cap_w = sample_steps(site.cap_times_s, cap_w, origin_s + power["time_s"][:-1] + 1e-7)
    np.testing.assert_allclose(power["cap_w"][:-1], expected_cap_w, rtol=1e-6, equal_nan=False)
    assert (power[columns.drop("workflows_w", errors="ignore")] > 0).all(axis=None)
    energy_kwh = np.diff(power["time_s"]) @ total_w[:-1] / 3.6e6
    assert read_table("power/totals.csv")["energy_kwh"][0] == pytest.approx(energy_kwh)

    has_results = all((directory / column.removesuffix("_w")).is_dir() for column in columns)
    if not has_results or len(read_table("batch/left_out.csv")):
        return False
    jobs, middles_s = read_table("batch/jobs.csv"), (power["time_s"][:-1] + np.diff(power["time_s"]) / 2).to_numpy()
    is_running = (jobs["start_s"].to_numpy() <= middles_s[:, None]) & (middles_s[:, None] < jobs["end_s"].to_numpy())
    batch_w = NODE_COUNT * IDLE_W + (BUSY_W - IDLE_W) * is_running @ jobs["nodes"]
    np.testing.assert_allclose(power["batch_w"][:-1], batch_w, rtol=1e-6, equal_nan=False)

    grid_s = np.arange(horizon["time_s"].iloc[-1] + 1)
    assert grid_s[-1] >= max(6 * 3600, site.running_end_s if site.running_nodes else 0)
    other_w = sample_steps(horizon["time_s"], horizon[columns.drop("batch_w")].sum(axis=1), grid_s)
    if (script := directory / "exports/slurm-reservations.sh").exists():
        batch_w = compute_exported_batch_w(site, script.read_text(), grid_s)
    else:  # the best that any script could do
        batch_w = NODE_COUNT * IDLE_W + (BUSY_W - IDLE_W) * np.where(grid_s < site.running_end_s, site.running_nodes, 0)
    return not (
        exceeds_cap(power["time_s"], total_w, power["cap_w"], site.window_s)
        or exceeds_cap(upper["time_s"], upper["total_w"], upper["cap_w"], site.window_s)
        or exceeds_cap(
            grid_s, site.pue * (other_w + batch_w), sample_steps(site.cap_times_s, cap_w, grid_s), site.window_s
        )
    )


@pytest.mark.parametrize("seed", range(10))
def test_checker_agrees_with_verdict_and_lower_cap_never_passes_after_failure(tmp_path, seed):
    site, verdicts = generate_site(tmp_path, seed), []
    (tmp_path / "site.toml").write_text(site.text)
    for factor in CAP_FACTORS:
        cap_w = (factor * site.cap_w).round()
        pd.DataFrame({"time": format_times(site.cap_times_s), "watts": cap_w}).to_csv(tmp_path / "cap.csv", index=False)
        run = execute_run(configure_site_run(tmp_path / "site.toml", tmp_path / "out"))
        assert run.passed == check_run(run.folder, site, cap_w) == (run.folder / "exports").exists(), run.failures
        verdicts.append(run.passed)
    assert verdicts == sorted(verdicts, reverse=True)
    assert verdicts[0] and not verdicts[-1]
