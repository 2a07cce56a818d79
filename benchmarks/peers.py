"""Each peer that is installed, beside Joulery on one short synthetic workload."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.random import Generator

from benchmarks import batch_speed, forecast_accuracy, services_speed, synthetic, workflow_speed
from benchmarks.batch_scenarios import build_scenario_from_settings
from benchmarks.common import UnavailableError, format_table_row, measure_cpu_time
from flows.workloads.batch.config import BatchSettings
from forecast import Series, Settings, backtest, fit, scores
from forecast.scoring import build_backtest_table

Timing = tuple[str, float, float]  # the description of the workload, and the CPU seconds of the peer and of Joulery


def benchmark_simgrid(directory: Path, rng: Generator) -> Timing:
    """Time both simulators of services. Each draws its own Poisson arrivals."""
    rate, jobs, program = 500, 40_000, services_speed.build_simgrid(directory)
    peer_speed = services_speed.measure_simgrid_speed(
        program, services_speed.MODEL_OPTIONS + services_speed.STACK_OPTIONS, rate, jobs, directory
    )
    services_speed.measure_joulery_speeds(rate, jobs, ())  # compiles
    joulery_speed = services_speed.measure_joulery_speeds(rate, 10 * jobs, ())["random-sp"]
    return f"{jobs:,} jobs at {rate} a second, at random on 1,024 servers", jobs / peer_speed, jobs / joulery_speed


def benchmark_accasim(directory: Path, rng: Generator) -> Timing:
    """Time both simulators of EASY backfilling on one synthetic log."""
    jobs, nodes = 10_000, 256
    synthetic.write_job_log(directory / "log.swf", rng, jobs, nodes, 0.7, 7)
    scenario = build_scenario_from_settings(BatchSettings(jobs=directory / "log.swf", nodes=nodes))
    peer_s = batch_speed.measure_accasim_cpu_s(scenario.jobs, nodes, directory)
    return f"EASY, {jobs:,} jobs on {nodes} nodes", peer_s, batch_speed.measure_easy_cpu_s(scenario)


def benchmark_saga(directory: Path, rng: Generator) -> Timing:
    """Time both implementations of HEFT on one layered workflow."""
    workflow, machines = synthetic.generate_layered_workflow(rng, 1000, 48, 3), 16
    peer_s, peer_makespan_s = workflow_speed.measure_saga(workflow, machines)
    joulery_s, makespan_s = workflow_speed.measure_heft_on_identical_machines(workflow, machines)
    description = (
        f"HEFT, {len(workflow):,} tasks on {machines} machines; makespans {peer_makespan_s:.0f} and {makespan_s:.0f} s"
    )
    return description, peer_s, joulery_s


def benchmark_chronos(directory: Path, rng: Generator) -> Timing:
    """Time both forecasters. Chronos is pretrained, so only Joulery's time includes training."""
    forecast_accuracy.load_chronos_pipeline()
    series, settings, start = Series("web", synthetic.generate_demand(rng, 8640, 10, 20), step_s=10), Settings(), 6912
    origins = np.arange(start, len(series.values), settings.horizon)
    peer_s, quantiles = measure_cpu_time(forecast_accuracy.predict_chronos, series, origins, settings.horizon)
    joulery_s, table = measure_cpu_time(lambda: backtest(fit([series.before(start)], settings), [series], [start]))
    peer_loss = scores(build_backtest_table(series, "chronos", origins, quantiles))["pinball"].item()
    joulery_loss = scores(table).set_index("model")["pinball"]["chosen"]
    return (
        f"{len(origins)} forecasts, and our training; pinball losses {peer_loss:.2f} and {joulery_loss:.2f}",
        peer_s,
        joulery_s,
    )


PEERS = {
    "SimGrid C++": benchmark_simgrid,
    "AccaSim": benchmark_accasim,
    "SAGA": benchmark_saga,
    "Chronos-Bolt small": benchmark_chronos,
}


def iter_comparison_rows(directory: Path, seed: int) -> Iterator[str]:
    """Yield a Markdown table row for each peer. The row of a missing peer says how to install it."""
    for name, run_benchmark in PEERS.items():
        try:
            description, peer_s, joulery_s = run_benchmark(directory, np.random.default_rng(seed))
            yield format_table_row(
                [description, name, f"{peer_s:.3g}", f"{joulery_s:.3g}", f"{peer_s / joulery_s:,.2f}"]
            )
        except UnavailableError as error:
            yield format_table_row([f"Not run. {error}", name, "", "", ""])
