"""Runs every scenario with every seed, and writes the comparison."""

import hashlib
import operator
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, as_completed
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from flows import progress
from flows.errors import InputError, format_option
from flows.ingest.toml import read_toml
from flows.outputs.run import REPORT, SUMMARY, Provenance, Run, write_run
from flows.outputs.run_directory import check_output_directory, hash_file
from flows.run_config import MAX_SEED
from flows.sections import Call
from flows.sources import iter_nested_values
from flows.sweep.battery_sizing import SIZING_FILE, build_sizing_section, build_sizing_table
from flows.sweep.comparison import OUTPUT_FILES, Comparison
from flows.sweep.inputs import SweepInputs, ingest_scenarios
from flows.sweep.measures import LostRunError, RunMeasures
from flows.sweep.pool import open_local_pool
from flows.sweep.report import build_sections
from flows.sweep.scenarios import Scenario, build_scenarios
from flows.sweep.worker import Job

MAX_RUNS = 10_000

type OpenPool = Callable[[Sequence[Job], SweepInputs], AbstractContextManager[list[Future[RunMeasures]]]]


@dataclass(frozen=True)
class SweepConfig:
    """The options of `joulery sweep`, and the `overrides` of `sweep_site`."""

    site: Path
    vary: Mapping[str, Sequence[Any]]
    output_directory: Path
    seeds: range
    workers: int | None = None
    dask: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def scenarios(self) -> list[Scenario]:
        """Every combination of the values in `vary`."""
        return build_scenarios(self.site, self.vary, self.overrides)

    @cached_property
    def input_paths(self) -> list[Path]:
        """The site file, and each text in a scenario as a path: an invalid scenario has no typed settings to search."""
        values = iter_nested_values([scenario.tables for scenario in self.scenarios])
        texts = dict.fromkeys(str(value) for value in values if isinstance(value, str | Path))
        paths = [self.site]
        for text in texts:
            with suppress(RuntimeError, ValueError):  # text that starts with "~" and names no user
                paths.append(self.site.parent / Path(text).expanduser())
        return paths

    def check_output_directory(self, fetched_names: Iterable[str] = ()) -> None:
        """Raise `InputError` if the sweep could not write its tables and `fetched_names`, or would replace an input."""
        names = [*OUTPUT_FILES, SIZING_FILE, SUMMARY, REPORT, *fetched_names]
        check_output_directory(self.output_directory, names, self.input_paths)

    def check_options(self) -> None:
        """Raise `InputError` if an option is invalid, or the output directory cannot be used."""
        seeds, seed, workers, dask = map(format_option, ("seeds", "seed", "workers", "dask"))
        if not 0 <= self.seeds.start < self.seeds.stop <= MAX_SEED + 1:
            raise InputError(f"Give {seeds} of 1 or more, and keep the seeds from {seed} on within 0 to {MAX_SEED}.")
        if self.workers is not None and (self.workers < 1 or self.dask):
            raise InputError(f"{workers} counts local processes. Give 1 or more, or with {dask} leave it out.")
        if self.dask and not find_spec("prefect_dask"):
            raise InputError(f'{dask} needs prefect-dask. Install Joulery with its extra: pip install ".[dask]".')
        if (run_count := len(self.scenarios) * len(self.seeds)) > MAX_RUNS:
            hint = f"Lower {seeds}, or list fewer values."
            raise InputError(f"That is {run_count:,} runs; the limit is {MAX_RUNS:,}. {hint}")
        self.check_output_directory()


def execute_sweep(
    config: SweepConfig,
    call: Call = operator.call,
    call_cached: Call | None = None,
    open_pool: OpenPool | None = None,
    workers_report: bool = False,
) -> Run:
    """Run a sweep whose options have been checked.

    Args:
        config: Its options.
        call: Calls the sweep's own steps.
        call_cached: Calls the steps of a run in its worker, through the cache; None for no cache.
        open_pool: Starts the runs. By default in local processes.
        workers_report: Whether the pool records each run as a task itself.
    """
    started_s, inputs = time.time(), call(ingest_scenarios, config.site, config.scenarios)
    config.check_output_directory(inputs.fetched_names.values())
    # Runs that start together have different seeds, so that later scenarios find their models in the cache.
    jobs = {
        (number, seed): Job(f"scenario {number}, seed {seed}", site, seed, call_cached, version("joulery"))
        for (number, site), seed in product(inputs.sites.items(), config.seeds)
        if site.sections or seed == config.seeds.start  # only sections draw random numbers
    }
    results = {run: RunMeasures(error=inputs.rejections[run[0]]) for run in product(inputs.rejections, config.seeds)}
    with (open_pool or partial(open_local_pool, config.workers))([*jobs.values()], inputs) as futures:
        runs = dict(zip(futures, jobs, strict=True))
        progress.report_progress("Running the scenarios")
        for completed, future in enumerate(as_completed(futures), 1):
            result = results[runs[future]] = _get_result(future)
            if not workers_report:
                with suppress(LostRunError):
                    call(confirm_run, jobs[runs[future]].name, inputs, result)
            progress.report_progress("Running the scenarios", completed, len(jobs))
            progress.report_run_progress(completed, len(jobs) + 1)
    for number, seed in product(inputs.sites, config.seeds):
        results.setdefault((number, seed), results[number, config.seeds.start])
    return call(write_comparison, config, inputs, dict(sorted(results.items())), started_s)


def confirm_run(name: str, inputs: SweepInputs, result: RunMeasures) -> RunMeasures:
    """Stand for the finished run `name` in the task graph, downstream of `inputs`. Fail if it gave no result."""
    return result.raise_for_error()


def write_comparison(
    config: SweepConfig, inputs: SweepInputs, results: Mapping[tuple[int, int], RunMeasures], started_s: float
) -> Run:
    """Write the sweep's run directory."""
    comparison = Comparison(inputs.scenarios, config.seeds, results)
    sections = build_sections(comparison, inputs.warnings, inputs.notes)
    files = comparison.build_tables() | {name: inputs.files[path] for path, name in inputs.fetched_names.items()}
    if (sizing_table := build_sizing_table(comparison)) is not None:
        sections.insert(1, build_sizing_section(comparison, sizing_table))
        files[SIZING_FILE] = sizing_table
    scenarios = [
        {"scenario": scenario.number, "values": scenario.values}
        | Counter(result.status for result in comparison.get_results(scenario))
        for scenario in inputs.scenarios
    ]
    input_hashes = {config.site: hash_file(config.site)} | {
        path: hashlib.sha256(content).hexdigest()
        for path, content in inputs.files.items()
        if path not in inputs.fetched_names
    }
    settings = {"site": read_toml(config.site), "vary": config.vary, "seeds": list(config.seeds)}
    if config.overrides:
        settings["overrides"] = config.overrides
    errors = [result.error for result in results.values() if result.error]
    run = Run(config.output_directory, {"scenarios": scenarios, "seeds": list(config.seeds)}, sections, errors)
    provenance = Provenance(started_s, config.seeds.start, settings, input_hashes, config.input_paths)
    return write_run(run, f"Sweep of {config.site.name}", files, provenance)


def _get_result(future: Future[RunMeasures]) -> RunMeasures:
    try:
        return future.result()
    except LostRunError as error:
        return RunMeasures(error=str(error))
    except Exception as error:
        return RunMeasures(error=f"Its worker gave no result: {error!r}.")
