"""Time of each single command on a small synthetic input, with its start-up: python -m benchmarks.small_commands"""

import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import JOULERY, format_table_header, format_table_row
from benchmarks.features import FEATURES
from benchmarks.measure import measure_command

SEED, RUN_COUNT = 0, 3


def write_inputs(directory: Path) -> list[list[str]]:
    """Write the small input of `python -m benchmarks` for each command, and return the arguments of each."""
    commands = [
        FEATURES[name].write_inputs(directory, np.random.default_rng(SEED), FEATURES[name].default_size // 10).command
        for name in ("inspect", "forecast", "caps", "batch", "schedule", "attribute", "calibrate")
    ]
    return [*filter(None, commands)]


def main() -> None:
    """Print the fastest of `RUN_COUNT` runs of each command. The first may compile."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    print(format_table_header("Command", "Wall s", "CPU s", "Peak MB"))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for arguments in [*write_inputs(directory), ["compare", "batch-0", "batch-1"]]:
            usages = [
                measure_command([JOULERY, *arguments, *_list_output_options(arguments[0], number)], directory)
                for number in range(RUN_COUNT)
            ]
            usage = min(usages, key=lambda usage: usage.wall_s)
            cells = [f"`{arguments[0]}`", f"{usage.wall_s:.2f}", f"{usage.cpu_s:.2f}", f"{usage.peak_mb:,.0f}"]
            print(format_table_row(cells), flush=True)


def _list_output_options(command: str, run_number: int) -> list[str]:
    """Each run has a new directory, so that it reuses no saved model."""
    return [] if command == "inspect" else [f"--out={command}-{run_number}"]


if __name__ == "__main__":
    main()
