"""Reading a synthetic request log into demand, beside `pyarrow.csv` parsing it alone.

python -m benchmarks.read_speed [--rows N] [--repeats N]

Both alternate on one file, which is in the page cache, with the same threads. A cell is the best wall s / CPU s.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from benchmarks.common import format_table_header, format_table_row
from flows.ingest.formats.demand import read_demand
from flows.ingest.formats.demand_columns import Trace

START_S = 1_800_000_000
REQUESTS_PER_S = 120
TIME_FORMATS = {
    "epoch seconds": lambda ms: pa.array(ms / 1000),
    "epoch milliseconds": pa.array,
    "ISO": lambda ms: pa.array(ms, pa.timestamp("ms")),
    "ISO with a zone": lambda ms: pa.array(ms, pa.timestamp("ms", "UTC")),
}
LOGS = [
    *((time_format, ("status", "bytes")) for time_format in TIME_FORMATS),
    *(
        (time_format, other_columns)
        for other_columns in [("service", "status", "bytes"), ()]
        for time_format in ("epoch seconds", "ISO")
    ),
]


def write_log(path: Path, row_count: int, time_format: str, other_columns: tuple[str, ...]) -> int:
    """Write a request log, and return the number of requests before its last, incomplete second."""
    rng = np.random.default_rng(0)
    ms = (START_S * 1000 + rng.exponential(1000 / REQUESTS_PER_S, row_count).cumsum()).astype(np.int64)
    columns = {
        "timestamp": TIME_FORMATS[time_format](ms),
        "service": pc.take(pa.array(["search", "cart", "feed"]), rng.integers(3, size=row_count)),
        "status": rng.choice([200, 200, 200, 304, 404], row_count),
        "bytes": rng.integers(100, 100_000, row_count),
    }
    table = pa.table({name: columns[name] for name in ("timestamp", *other_columns)})
    pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(quoting_style="none"))
    return int((ms // 1000 < ms[-1] // 1000).sum())


def measure_time(function: Callable[[], object]) -> tuple[float, float]:
    """Return the wall seconds and CPU seconds of a call of `function`."""
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    function()
    return time.perf_counter() - wall_s, time.process_time() - cpu_s


def compare_readers(path: Path, expected_count: int, repeats: int) -> list[str]:
    """Return the table cells for `pyarrow.csv`, for `read_demand` and for their ratio."""
    readers = [lambda: pyarrow.csv.read_csv(path), lambda: read_demand(Trace(demand=path))]
    actual_count = sum(values.sum() for values in readers[1]().values.values())
    assert actual_count == expected_count, f"{actual_count} requests were read; expected {expected_count}"
    pyarrow_s, joulery_s = np.min([[measure_time(reader) for reader in readers] for _ in range(repeats)], axis=0)
    return [f"{wall:.2f} / {cpu:.2f}" for wall, cpu in (pyarrow_s, joulery_s, joulery_s / pyarrow_s)]


def main() -> None:
    """Print a table row for each log format."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print(format_table_header("Times", "Other columns", "MB", "`pyarrow.csv`", "Joulery", "Ratio"))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "requests.csv")
        for time_format, other_columns in LOGS:
            cells = compare_readers(path, write_log(path, options.rows, time_format, other_columns), options.repeats)
            print(
                format_table_row(
                    [time_format, ", ".join(other_columns) or "none", path.stat().st_size // 10**6, *cells]
                ),
                flush=True,
            )


if __name__ == "__main__":
    main()
