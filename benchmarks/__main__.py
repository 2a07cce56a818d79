"""Time and peak memory of every feature, on synthetic inputs: python -m benchmarks [NAME ...]"""

import argparse
import json
import math
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.common import JOULERY, format_table_header, format_table_row
from benchmarks.features import FEATURES, WIDTH_FEATURES, Feature, Invocations
from benchmarks.measure import MeasurementError, Usage, measure_command, run_measurement_module

SIZES = {"small": Fraction(1, 10), "usual": 1, "large": 10}
MAX_GROWTH_FACTOR = 12
STUDIES = ("start-up", "peers")


def format_usage(usage: Usage | None) -> str:
    """Format wall seconds, CPU seconds and peak MB as one table cell."""
    return f"{usage.wall_s:.2f} / {usage.cpu_s:.2f} / {usage.peak_mb:,.0f}" if usage else ""


def measure_interface(interface: str, inputs: dict[Path, Invocations], is_warm: bool) -> dict[Path, Usage]:
    """Measure one interface on each input, smallest first, because a process's peak memory never decreases.

    A warm-up run compiles and imports. A command skips it if the disk caches are filled (`is_warm`).
    """
    runs = [
        (directory, getattr(invocations, interface))
        for directory, invocations in inputs.items()
        if getattr(invocations, interface)
    ]
    if not runs:
        return {}
    if interface == "command":
        usages = [
            measure_command([JOULERY, *arguments], directory) for directory, arguments in runs[: not is_warm] + runs
        ]
    else:
        usages = run_measurement_module("worker", [json.dumps([runs[0], *runs], default=str)], runs[0][0])
    return {directory: usage for (directory, _), usage in zip(runs, usages[-len(runs) :], strict=True)}


def format_growth(default: Usage, large: Usage) -> str:
    """Format the ratios of CPU time and peak memory, in bold above `MAX_GROWTH_FACTOR`."""
    ratios = large.cpu_s / default.cpu_s, large.peak_mb / default.peak_mb
    return " / ".join(f"**{ratio:.1f}**" if ratio > MAX_GROWTH_FACTOR else f"{ratio:.1f}" for ratio in ratios)


def iter_feature_rows(
    name: str, feature: Feature, scratch_directory: Path, options: argparse.Namespace
) -> Iterator[str]:
    """Measure `feature`, and yield a table row for each input size."""
    input_sizes = {
        scratch_directory / name / size: math.ceil(feature.default_size * scale)
        for size, scale in SIZES.items()
        if size in options.sizes
    }
    inputs = {}
    for directory, input_size in input_sizes.items():
        directory.mkdir(parents=True)
        inputs[directory] = feature.write_inputs(directory, np.random.default_rng(options.seed), input_size)
    # The default size only serves to measure growth, which the start-up of a command or flow would mask.
    extreme_inputs = {
        directory: invocations
        for directory, invocations in inputs.items()
        if directory.name != "usual" or len(inputs) == 1
    }
    usages_by_interface: dict[str, dict[Path, Usage]] = {}
    for interface in reversed(Invocations._fields):
        if interface in options.ways:
            usages_by_interface[interface] = measure_interface(
                interface, inputs if interface == "python" else extreme_inputs, is_warm="flow" in usages_by_interface
            )
    python_usages = {directory.name: usage for directory, usage in usages_by_interface.get("python", {}).items()}
    for directory, input_size in input_sizes.items():
        growth = (
            format_growth(python_usages["usual"], python_usages["large"])
            if directory.name == "large" and "usual" in python_usages
            else ""
        )
        cells = [
            format_usage(usages_by_interface.get(interface, {}).get(directory)) for interface in Invocations._fields
        ]
        yield format_table_row([f"`{name}`", f"{input_size:,} {feature.unit}", *cells, growth])


def iter_start_up_rows(scratch_directory: Path) -> Iterator[str]:
    """Yield a table row for each command whose time is mostly start-up."""
    empty_environment = {
        "NUMBA_CACHE_DIR": str(scratch_directory / "code"),
        "PREFECT_HOME": str(scratch_directory / "new-prefect"),
    }
    cached_environment = empty_environment | {"JOULERY_CACHE": str(scratch_directory / "cache")}
    reference = "import torch; from prefect import flow"
    usage = measure_command([sys.executable, "-c", reference], scratch_directory)
    yield format_table_row([f"`python -c '{reference}'`", format_usage(usage)])
    for label, arguments, environment in [
        ("`joulery --help`", ["--help"], {}),
        ("`joulery record`, for 3 s", ["record", "--meter=none", "--duration=3s", "--out=recorded"], {}),
        ("`joulery demo`, with nothing compiled or cached", ["demo"], cached_environment),
        ("`joulery demo` again, from the cache", ["demo"], cached_environment),
        ("`joulery demo --no-cache`, with compiled code", ["demo", "--no-cache"], cached_environment),
    ]:
        yield format_table_row(
            [label, format_usage(measure_command([JOULERY, *arguments], scratch_directory, **environment))]
        )


def print_rows(rows: Iterator[str], name: str) -> bool:
    """Print `rows`, and return whether every measurement succeeded."""
    try:
        for row in rows:
            print(row, flush=True)
    except MeasurementError as error:
        print(f"{name} failed: {error}", file=sys.stderr)
        return False
    return True


def parse_arguments() -> argparse.Namespace:
    """Parse the command line, and validate the benchmark names."""
    known_names, default_names = [*FEATURES, *WIDTH_FEATURES, *STUDIES], [*FEATURES, *STUDIES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"by default {', '.join(default_names)}; also {', '.join(WIDTH_FEATURES)}"
    )
    parser.add_argument("--ways", nargs="+", choices=Invocations._fields, default=Invocations._fields)
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument(
        "--seed", type=int, default=secrets.randbelow(10_000), help="seed of the inputs; random by default"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(known_names):
        parser.error(f"there is no benchmark {min(unknown)!r}; use {', '.join(known_names)}")
    options.names = [name for name in known_names if name in (options.names or default_names)]
    return options


def main() -> None:
    """Run the selected benchmarks. The exit status is 1 if any fails."""
    options, features, passed = parse_arguments(), FEATURES | WIDTH_FEATURES, True
    with tempfile.TemporaryDirectory() as name:
        scratch_directory = Path(name)
        # Isolate the runs from the user's cache, Prefect server and history.
        for variable in (
            "PREFECT_API_URL",
            "PREFECT_PROFILE",
            "PREFECT_PROFILES_PATH",
            "PREFECT_SERVER_EPHEMERAL_ENABLED",
        ):
            os.environ.pop(variable, None)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        os.environ.update(JOULERY_CACHE="off", PREFECT_HOME=str(scratch_directory / "prefect"))
        print(f"Inputs of seed {options.seed}. A cell is wall s / CPU s / peak MB.")
        if feature_names := [name for name in options.names if name in features]:
            print(f"\n{format_table_header('Feature', 'Input', 'Command', 'Flow', 'Python', 'Growth in CPU / memory')}")
        for name in feature_names:
            passed &= print_rows(iter_feature_rows(name, features[name], scratch_directory, options), name)
        if "start-up" in options.names:
            print(f"\n{format_table_header('Run', 'Usage')}")
            passed &= print_rows(iter_start_up_rows(scratch_directory), "start-up")
        if "peers" in options.names:
            print(f"\n{format_table_header('Work', 'Peer', 'Its CPU s', 'Our CPU s', 'Ratio')}")
            passed &= print_rows(peers.iter_comparison_rows(scratch_directory, options.seed), "peers")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
