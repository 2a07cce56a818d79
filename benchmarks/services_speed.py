"""Jobs simulated in a CPU second on 1,024 servers, beside SimGrid.

    python -m benchmarks.services_speed

It needs g++ and Debian's libsimgrid-dev, libboost-dev and python3-simgrid. Set-up time is excluded on both sides.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import UnavailableError, format_table_header, format_table_row, get_shared_path
from benchmarks.measure import measure_command
from flows.settings import parse_settings
from flows.workloads.services.config import ServicesSettings
from flows.workloads.services.inputs import read_traces
from flows.workloads.services.popcorns.inputs import load_inputs
from optim.placement.planner import Planner
from optim.placement.policies.catalogue import create_published_policy
from optim.placement.policies.comparison import PolicyComparison
from optim.placement.policies.tuning import create_initial_settings, sample_trials
from optim.placement.problem import Problem
from simcore.services.simulation import Simulation

MODEL_OPTIONS = [
    "--log=root.thres:error",
    "--cfg=network/model:CM02",
    "--cfg=network/crosstraffic:0",
    "--cfg=network/TCP-gamma:0",
]
STACK_OPTIONS = ["--cfg=contexts/stack-size:64", "--cfg=contexts/guard-size:0"]
# The number of jobs for SimGrid and for Joulery, by arrival rate.
JOB_COUNTS = {25: (40_000, 1_000_000), 500: (40_000, 1_000_000), 5000: (30_000, 300_000)}


def build_simgrid(directory):
    """Compile the peer's C++ program in `directory`, and return its command."""
    command = [
        "g++",
        "-O2",
        "-std=c++17",
        get_shared_path("peers", "net_simgrid.cpp"),
        "-lsimgrid",
        "-o",
        directory / "peer",
    ]
    if not shutil.which("g++") or subprocess.run(command, capture_output=True).returncode:
        raise UnavailableError("Install SimGrid: apt-get install g++ libsimgrid-dev libboost-dev")
    return [directory / "peer"]


def measure_simgrid_speed(program, options, rate, jobs, directory):
    """Return the jobs per CPU second of `program`, excluding its start-up, for `jobs` jobs at `rate` per second."""
    workload, platform, times_s = (
        get_shared_path("peers", "net_workload.py"),
        get_shared_path("peers", "fattree16.xml"),
        [],
    )
    for count in (1, jobs):
        path = directory / "jobs.txt"
        path.write_bytes(subprocess.check_output([sys.executable, workload, str(rate), str(count)]))
        times_s.append(measure_command([*program, platform, path, *options], directory).cpu_s)
    return jobs / (times_s[1] - times_s[0])


def place_randomly(job, site):
    """Return two distinct random servers."""
    first = site.random.randrange(1024)
    return first, (first + 1 + site.random.randrange(1023)) % 1024


def measure_joulery_speeds(rate, jobs, names):
    """Return the jobs per CPU second of each policy in `names`, tuned, or else of `random-sp`, untuned."""
    arrivals = {"rate_per_s": rate, "length": 2 * jobs // rate}
    keys = {"hardware": "popcorns", "arrivals": arrivals, "fat_tree_k": 16, "validate_last": jobs // rate}
    config = parse_settings(ServicesSettings, keys)
    inputs = load_inputs(config, read_traces(config))
    resources, workload = inputs.resources, inputs.workload
    if not names:
        settings = create_initial_settings(resources.system)
        policy = create_published_policy("random-sp", resources.system, settings, 0)
        outcomes = {"random-sp": Simulation(resources.system, workload, settings.timers, policy).run_to_completion()}
    else:
        trials = sample_trials(resources.system, inputs.demand.filled[:, : inputs.start_step], 1.0, workload.end_s, 0)
        placement = Planner(resources).solve(Problem(resources, (rate + 1.3 * rate**0.5,), 60.0)).solution
        schedule = [(float(start_s), placement) for start_s in range(0, int(workload.end_s), 60)]
        comparison = PolicyComparison(resources, trials, workload, schedule, placers={"python": place_randomly})
        outcomes = {name: comparison.evaluate_policy(name).outcome for name in names}
    return {name: outcome.latencies.jobs / outcome.cpu_s for name, outcome in outcomes.items()}


def main():
    """Print a table row for each arrival rate."""
    compiled = ["SimGrid C++", "`random-sp`", "`cns`", "`plan`"]
    print(format_table_header("Jobs a second", *compiled, "SimGrid's Python API", "A Python policy"))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        program = build_simgrid(directory)
        for rate, (simgrid_job_count, joulery_job_count) in JOB_COUNTS.items():
            cpp_speed = measure_simgrid_speed(
                program, MODEL_OPTIONS + STACK_OPTIONS, rate, simgrid_job_count, directory
            )
            speeds = measure_joulery_speeds(
                rate, joulery_job_count, ("random-sp", "cns", "plan", "python") if rate <= 500 else ()
            )
            cells = [
                f"{rate:,}",
                f"{cpp_speed:,.0f}",
                f"{speeds['random-sp']:,.0f} ({speeds['random-sp'] / cpp_speed:.0f}x)",
            ]
            if rate <= 500:
                script = ["/usr/bin/python3", Path(__file__).with_name("services_simgrid.py")]
                python_speed = measure_simgrid_speed(script, MODEL_OPTIONS, rate, simgrid_job_count // 8, directory)
                cells += [
                    f"{speeds[name]:,.0f} (1/{speeds['random-sp'] / speeds[name]:.1f})" for name in ("cns", "plan")
                ]
                cells += [f"{python_speed:,.0f}", f"{speeds['python']:,.0f} ({speeds['python'] / python_speed:.0f}x)"]
            print(format_table_row(cells + [""] * (7 - len(cells))), flush=True)


if __name__ == "__main__":
    main()
