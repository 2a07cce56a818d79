"""Jobs simulated per CPU second under EASY on the KTH log, beside AccaSim."""

import collections
import collections.abc
import json
import logging
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks.batch_scenarios import load_scenario
from benchmarks.common import UnavailableError, measure_cpu_time
from optim.caps import Jobs, Scenario, replay


def measure_accasim_cpu_s(jobs: Jobs, node_count: int, directory: Path) -> float:
    """Time AccaSim on `jobs` with its output disabled. The time includes parsing, which it does while simulating."""
    if not find_spec("accasim"):
        raise UnavailableError("Install AccaSim: pip install --no-deps accasim sortedcontainers")
    logging.disable(logging.INFO)
    collections.Mapping = collections.abc.Mapping
    from accasim.base.allocator_class import FirstFit
    from accasim.base.scheduler_class import EASYBackfilling
    from accasim.base.simulator_class import Simulator

    rows = zip(jobs.submit_s, jobs.runtime_s, jobs.nodes, jobs.limit_s, strict=True)
    (directory / "jobs.swf").write_text(
        "".join(
            f"{job} {submit:.0f} -1 {run:.0f} {size} -1 1 {size} {limit:.0f} 1 1 1 1 1 1 1 -1 -1\n"
            for job, (submit, run, size, limit) in enumerate(rows, 1)
        )
    )
    system = {"groups": {"g": {"core": 1, "mem": 1000}}, "resources": {"g": node_count}, "start_time": 0}
    (directory / "system.json").write_text(json.dumps(system | {"equivalence": {"processor": {"core": 1}}}))
    output_options = dict.fromkeys(["scheduling_output", "statistics_output", "show_statistics"], False)
    files = str(directory / "jobs.swf"), str(directory / "system.json")
    simulator = Simulator(*files, EASYBackfilling(FirstFit()), RESULTS_FOLDER_PATH=str(directory), **output_options)
    cpu_s, _ = measure_cpu_time(simulator.start_simulation)
    assert simulator.dispatched_jobs == len(jobs)
    return cpu_s


def measure_easy_cpu_s(scenario: Scenario) -> float:
    """Return the mean CPU seconds of 20 replays under EASY."""
    replay(scenario, "easy")  # compiles
    return measure_cpu_time(lambda: [replay(scenario, "easy") for _ in range(20)])[0] / 20


def main() -> None:
    """Print the throughput of both simulators."""
    scenario = load_scenario("KTH")
    jobs_per_s = len(scenario.jobs) / measure_easy_cpu_s(scenario)
    print(f"easy: {jobs_per_s:,.0f} jobs per CPU second")
    with tempfile.TemporaryDirectory() as directory:
        peer_jobs_per_s = len(scenario.jobs) / measure_accasim_cpu_s(
            scenario.jobs, scenario.node_count, Path(directory)
        )
    speedup = jobs_per_s / peer_jobs_per_s
    print(f"AccaSim: {peer_jobs_per_s:,.0f} jobs per CPU second; easy is {speedup:,.0f} times as fast")


if __name__ == "__main__":
    main()
