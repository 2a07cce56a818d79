"""Paths, timing and table formatting for the benchmarks."""

import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

ROOT = Path(__file__).parents[1]
JOULERY = Path(sys.executable).with_name("joulery")


class UnavailableError(SystemExit):
    """An external dependency or data set is missing. The message says how to obtain it."""


def get_shared_path(*parts: str) -> Path:
    """Return a path under JOULERY_SHARED, which holds public traces, reference results and peers' workloads."""
    directory = Path(os.environ.get("JOULERY_SHARED") or ROOT.parent / "shared")
    if not directory.is_dir():
        raise UnavailableError("Set JOULERY_SHARED to the directory of public traces and peers' workloads.")
    return directory.resolve().joinpath(*parts)


def measure_cpu_time[Value](function: Callable[..., Value], *args: object) -> tuple[float, Value]:
    """Call `function`, and return its CPU seconds and its result."""
    started_s = time.process_time()
    value = function(*args)
    return time.process_time() - started_s, value


def format_table_row(cells: Iterable[object]) -> str:
    """Format a row of a Markdown table."""
    return f"| {' | '.join(map(str, cells))} |"


def format_table_header(*names: str) -> str:
    """Format the header and separator rows of a Markdown table."""
    return f"{format_table_row(names)}\n{'|---' * len(names)}|"
