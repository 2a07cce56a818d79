"""`joulery control` on real Slurm daemons through a dip of the cap: python -m benchmarks.control_dip

The jobs are synthetic, and record their own start and end. Power is modelled from those records and, with device caps,
from the log of a stand-in nvidia-smi. The controller is killed before the dip, and restarted inside it. Needs root.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import JOULERY, UnavailableError
from tests.slurm_cluster import (
    NODE_COUNT,
    SlurmCluster,
    create_directory,
    find_unavailable_reason,
    start_cluster,
    wait_until,
    write_script,
)

IDLE_W, BASE_W, BUSY_W = 100, 200, 500  # a busy node draws BASE_W plus its device's cap
FULL_CAP_W, DIP_CAP_W = NODE_COUNT * BUSY_W, 2100
DEVICE_CAPS_W, SLOWDOWNS = [100, 150, 200, 250, 300], [1.9, 1.35, 1.14, 1.05, 1.0]
JOB_COUNT = 60
_RESERVATION_TIMEOUT_S = 3


class DipScenario(NamedTuple):
    """The timeline of a run, in seconds from the arrival of all jobs.

    Slurm looks ahead by time limit, which is at least a minute, so the cluster can fill only before `dip_start_s` - 60.
    """

    runtime_range_s: tuple[float, float]
    kill_s: float
    dip_start_s: float
    restart_s: float
    dip_end_s: float
    has_device_caps: bool


SCENARIOS = {
    "short": DipScenario((4.8, 6.0), 20, 64, 65, 80, has_device_caps=False),
    "long": DipScenario((15.0, 27.0), 75, 100, 110, 160, has_device_caps=True),
}

_NVIDIA_SMI_SCRIPT = """log={directory}/caps/$SLURMD_NODENAME
case "$*" in
    *power.limit*) echo "0, $(tail -n 1 "$log" | cut -d ' ' -f 2).00" ;;
    --query-gpu=index*) echo 0 ;;
    *-pl*) echo "$(date +%s.%N) ${{4%.*}}" >>"$log" ;;
esac"""

# Progress is in microseconds of uncapped runtime, at the speed that the device cap of the job's first node allows.
_JOB_SCRIPT = """start=$EPOCHREALTIME remaining=$1
if [ -e speeds ]; then
    mapfile -t speeds <speeds
    now=${start/./}
    while ((remaining > 0)); do
        cap=$(tail -n 1 "caps/$SLURMD_NODENAME") previous=$now
        sleep 0.2
        now=${EPOCHREALTIME/./}
        ((remaining -= (now - previous) * speeds[${cap#* }] / 1000))
    done
else
    sleep "${remaining}e-6"
fi
echo "$SLURM_JOB_ID $start $EPOCHREALTIME $SLURM_JOB_NODELIST" >>records
"""


def write_site(directory: Path, *, has_device_caps: bool = False) -> Path:
    """Write the site file of the test cluster and a constant cap, and return the site file's path."""
    power_keys = f"busy_w = {BUSY_W}"
    if has_device_caps:
        rows = [
            f"job,{cap_w},{cap_w},{100 * slowdown:g}\n"
            for cap_w, slowdown in zip(DEVICE_CAPS_W, SLOWDOWNS, strict=True)
        ]
        (directory / "sweep.csv").write_text("application,cap_w,power_w,runtime_s\n" + "".join(rows))
        power_keys = f'sweep = "sweep.csv"\nbase_w = {BASE_W}\ndevice = "gpu"'
    (directory / "jobs.csv").touch()
    write_cap(directory, {})
    (site := directory / "site.toml").write_text(
        f'[batch]\njobs = "jobs.csv"\ncap = "cap.csv"\nnodes = {NODE_COUNT}\nidle_w = {IDLE_W}\n{power_keys}\n'
    )
    return site


def write_setup(site: Path) -> Path:
    """Run `joulery control --setup`, and return the directory of its files."""
    subprocess.run([JOULERY, "control", site, "--setup", site.parent / "setup"], check=True, stdout=sys.stderr)
    return site.parent / "setup"


def write_cap(directory: Path, changes_w: dict[float, float]) -> None:
    """Atomically replace the cap with `FULL_CAP_W` from an hour ago, followed by `changes_w`, by epoch time."""
    rows = {time.time() - 3600: FULL_CAP_W, **changes_w}
    lines = [f"{datetime.fromtimestamp(time_s, UTC):%FT%TZ},{watts}\n" for time_s, watts in rows.items()]
    (temporary := directory / "cap.tmp").write_text("time,watts\n" + "".join(lines))
    temporary.replace(directory / "cap.csv")


def install_device_stand_in(directory: Path) -> None:
    """Write an nvidia-smi that appends each power limit, with its time, to a file for the calling node."""
    (directory / "caps").mkdir()
    for index in range(1, NODE_COUNT + 1):
        (directory / f"caps/n{index}").write_text(f"0 {DEVICE_CAPS_W[-1]}\n")
    speeds = 1000 / np.interp(range(DEVICE_CAPS_W[-1] + 1), DEVICE_CAPS_W, SLOWDOWNS)
    (directory / "speeds").write_text("".join(f"{speed:.0f}\n" for speed in speeds))
    write_script(directory / "bin/nvidia-smi", _NVIDIA_SMI_SCRIPT.format(directory=directory))


@contextmanager
def run_controller(cluster: SlurmCluster, interval: str = "1s") -> Iterator[None]:
    """Run `joulery control --apply` in the body of the block, and then kill it with SIGKILL."""
    directory = cluster.directory
    command = [
        JOULERY,
        "control",
        directory / "site.toml",
        "--apply",
        "--interval",
        interval,
        "--out",
        directory / "out",
    ]
    with (
        (log_path := directory / "controller.log").open("a") as log,
        subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *command], env=os.environ | cluster.environment, stdout=log, stderr=log
        ) as process,
    ):
        try:
            yield
        finally:
            status = process.poll()
            process.kill()
            if status is not None:
                raise RuntimeError(f"the controller exited with status {status}: {log_path.read_text()}")


def wait_for_cycle(directory: Path) -> float:
    """Wait until the controller finishes a cycle, and return that epoch time."""
    path, start_s = directory / "out/joulery-control.prom", time.time()
    wait_until(lambda: path.exists() and path.stat().st_mtime > start_s, "a control cycle")
    return path.stat().st_mtime


def sleep_until(time_s: float) -> None:
    """Sleep until an epoch time."""
    time.sleep(max(time_s - time.time(), 0))


def announce_dip(cluster: SlurmCluster, scenario: DipScenario) -> int:
    """Write the dip to the cap file, and return the epoch time of the scenario's time 0.

    If the controller has not reserved the dip by then, as on a loaded host, the timeline is postponed.
    """
    for attempt in range(1, 7):
        origin_s = math.ceil(time.time()) + attempt * _RESERVATION_TIMEOUT_S
        previous = cluster.list_reservations()
        write_cap(
            cluster.directory, {origin_s + scenario.dip_start_s: DIP_CAP_W, origin_s + scenario.dip_end_s: FULL_CAP_W}
        )
        sleep_until(origin_s - 0.3)
        if cluster.list_reservations() != previous and time.time() < origin_s + 0.5:
            return origin_s
    raise TimeoutError(f"the controller reserved no dip: {(cluster.directory / 'controller.log').read_text()}")


def compute_modelled_power(
    directory: Path, records: list[tuple[float, float, list[str]]], times_s: np.ndarray
) -> np.ndarray:
    """Return the cluster's watts at each epoch time, from each job's start, end and nodes, and the device caps."""
    watts = np.full(len(times_s), float(NODE_COUNT * IDLE_W))
    for start_s, end_s, nodes in records:
        for node in nodes:
            node_w = np.full(len(times_s), BUSY_W)
            if (path := directory / "caps" / node).exists():
                changes_s, caps_w = np.loadtxt(path, ndmin=2).T
                node_w = BASE_W + caps_w[np.searchsorted(changes_s, times_s, "right") - 1]
            watts += np.where((start_s <= times_s) & (times_s < end_s), node_w - IDLE_W, 0)
    return watts


def measure_run(cluster: SlurmCluster, scenario: DipScenario, origin_s: float) -> dict[str, float]:
    """Compute a finished run's figures from the jobs' own records, exactly, between consecutive events."""
    records = []
    for line in (cluster.directory / "records").read_text().splitlines():
        _, start_s, end_s, node_list = line.split()
        nodes = (
            cluster.run_client("scontrol", "show", "hostnames", node_list).stdout.split()
            if "[" in node_list
            else [node_list]
        )
        records.append((float(start_s), float(end_s), nodes))
    start_s, end_s, node_counts = np.array([(start, end, len(nodes)) for start, end, nodes in records]).T
    dip_start_s, dip_end_s = origin_s + scenario.dip_start_s, origin_s + scenario.dip_end_s
    cap_changes_s = [np.loadtxt(path, ndmin=2)[:, 0] for path in cluster.directory.glob("caps/*")]
    events_s = np.concatenate([[origin_s, dip_start_s, dip_end_s], start_s, end_s, *cap_changes_s])
    edges_s = np.unique(events_s.clip(origin_s, max(end_s.max(), dip_end_s)))
    times_s = edges_s[:-1]
    watts = compute_modelled_power(cluster.directory, records, times_s)
    busy_nodes = ((start_s <= times_s[:, None]) & (times_s[:, None] < end_s)) @ node_counts
    is_dip = (dip_start_s <= times_s) & (times_s < dip_end_s)
    return {
        "recorded_jobs": len(records),
        "completed_jobs": len(cluster.query_jobs("State", "completed")),
        "max_excess_w": (watts - np.where(is_dip, DIP_CAP_W, FULL_CAP_W)).max(),
        "peak_dip_w": watts[is_dip].max(),
        "max_busy_nodes_before": busy_nodes[times_s < dip_start_s].max(),
        "max_busy_nodes_after": busy_nodes[times_s >= dip_end_s].max(initial=0),
        "mean_busy_nodes_in_dip": np.average(busy_nodes[is_dip], weights=np.diff(edges_s)[is_dip]),
        "starts_in_dip": int(((dip_start_s <= start_s) & (start_s < dip_end_s)).sum()),
        "mean_wait_s": (start_s - origin_s).mean(),
        "energy_j": watts @ np.diff(edges_s),
        "makespan_s": end_s.max() - origin_s,
    }


def simulate_run(scenario: DipScenario, runtimes_s: np.ndarray, node_counts: np.ndarray) -> dict[str, float]:
    """Predict the run from its inputs alone, with a controller that is never killed."""
    from optim.control import ControlSettings
    from optim.control.simulation import simulate_controller
    from simcore.batch.scenario import Jobs, Levels, NodeType, Scenario
    from simcore.steps import StepPower

    curve = Levels.create_uncapped(BUSY_W)
    if scenario.has_device_caps:
        curve = Levels(DEVICE_CAPS_W, [BASE_W + cap_w for cap_w in DEVICE_CAPS_W], SLOWDOWNS)
    limit = StepPower([0, scenario.dip_start_s, scenario.dip_end_s], [FULL_CAP_W, DIP_CAP_W, FULL_CAP_W])
    jobs = Jobs(np.zeros(JOB_COUNT), runtimes_s, 60.0, node_counts)
    outcome = simulate_controller(
        Scenario([NodeType(NODE_COUNT, IDLE_W)], [curve], jobs, limit=limit),
        ControlSettings(interval_s=1, backfill_interval_s=1),
    )
    return {
        "simulated_mean_wait_s": outcome.wait_s.mean(),
        "simulated_energy_j": outcome.energy_j,
        "simulated_makespan_s": outcome.makespan_s,
    }


def run_scenario(scenario: DipScenario, seed: int) -> dict[str, float]:
    """Run `scenario` on a new cluster, and return the measured and the simulated figures."""
    runtimes_s = np.random.default_rng(seed).uniform(*scenario.runtime_range_s, JOB_COUNT)
    node_counts = np.where(np.arange(JOB_COUNT) % 10 == 5, 2, 1)
    with create_directory() as directory:
        setup_directory = write_setup(write_site(directory, has_device_caps=scenario.has_device_caps))
        (directory / "job.sh").write_text(_JOB_SCRIPT)
        with start_cluster(directory, setup_directory) as cluster:
            if scenario.has_device_caps:
                install_device_stand_in(directory)
            with run_controller(cluster):
                job_ids = [
                    cluster.submit_job(
                        "--hold", f"--nodes={count}", "--job-name=job", command=f"bash job.sh {runtime_s * 1e6:.0f}"
                    )
                    for runtime_s, count in zip(runtimes_s, node_counts, strict=True)
                ]
                wait_for_cycle(directory)
                origin_s = announce_dip(cluster, scenario)
                sleep_until(origin_s)
                cluster.run_client("scontrol", "release", ",".join(job_ids))
                sleep_until(origin_s + scenario.kill_s)
            killed_s = time.time() - origin_s
            sleep_until(origin_s + scenario.restart_s)
            with run_controller(cluster):
                recovered_s = wait_for_cycle(directory) - origin_s
                sleep_until(origin_s + scenario.dip_end_s)
                wait_until(lambda: not cluster.query_jobs("State", "pending,running"), "the last job", timeout_s=180)
            wait_until(lambda: not cluster.query_jobs("State", "completing"), "the last epilog")
            figures = measure_run(cluster, scenario, origin_s) | {"killed_s": killed_s, "recovered_s": recovered_s}
            print((directory / "controller.log").read_text(), file=sys.stderr)
    return {name: float(value) for name, value in (figures | simulate_run(scenario, runtimes_s, node_counts)).items()}


def main() -> None:
    """Print the figures as JSON, and the controller's log to standard error."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=SCENARIOS, nargs="?", default="long")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if reason := find_unavailable_reason():
        raise UnavailableError(reason)
    with suppress(PermissionError):
        os.nice(-10)  # the timeline is in wall time, so other work on the host must not delay it
    print(json.dumps(run_scenario(SCENARIOS[options.scenario], options.seed), indent=2))


if __name__ == "__main__":
    main()
