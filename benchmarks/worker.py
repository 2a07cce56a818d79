"""Measures Python calls sequentially in one new process, each with an empty output directory."""

import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import chdir
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from benchmarks.measure import Usage, measure_usage, print_usages


class Call(NamedTuple):
    """A function and its arguments. It also receives the output directory as `out`."""

    function: str  # module:name
    args: Sequence[Any]
    keywords: Mapping[str, Any] = {}


def run_site_without_prefect(site: str, out: Path) -> None:
    """Plan a whole site in this process."""
    from flows.run_config import configure_site_run
    from flows.runner import execute_run

    execute_run(configure_site_run(Path(site), out))


def run_sweep_without_prefect(site: str, vary: Mapping[str, Any], seeds: int, out: Path) -> None:
    """Run a sweep with `seeds` seeds for each scenario."""
    from flows.sweep.sweep import SweepConfig, execute_sweep

    execute_sweep(SweepConfig(Path(site), vary, out, range(seeds)))


def run_inspection(path: str, out: Path) -> None:
    """Inspect the file at `path`. `out` is unused, because an inspection writes nothing."""
    from flows import inspect_file

    inspect_file(path)


def run_forecast_on_frame(path: str, out: Path, **settings: Any) -> None:
    """Forecast the request log at `path`, which is passed as a data frame. The measurement includes loading it."""
    import pyarrow.csv

    from flows import run_stage

    run_stage("forecast", demand=pyarrow.csv.read_csv(path).to_pandas(), out=out, **settings)


def measure_call(directory: str, call: Call) -> Usage:
    """Measure `call`, with `directory` as the working directory."""
    with tempfile.TemporaryDirectory() as scratch_directory, chdir(directory):
        return measure_usage(
            lambda: resolve_name(call.function)(*call.args, **call.keywords, out=Path(scratch_directory, "out"))
        )


if __name__ == "__main__":
    print_usages([measure_call(directory, Call(*call)) for directory, call in json.loads(sys.argv[1])])
