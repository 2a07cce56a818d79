"""Detects a file's format from the options, its first lines and its columns."""

import re
from codecs import BOM_UTF8
from collections.abc import Collection
from pathlib import Path

from flows.errors import InputError, format_option
from flows.ingest.files import get_format_suffix, read_prefix
from flows.ingest.formats.processes_nextflow import is_nextflow_trace
from flows.ingest.formats.tariff import detect_tariff
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.table import Table
from flows.ingest.tables.units import get_si_unit, normalize_name, split_header

_OPTION_PATTERNS = {
    "demand": "step|until|rows|(time|value|series)_column",
    "sweep": "(application|power|energy|runtime)_(column|unit)|uncapped_w",
    "meter": "meter_column|max_gap|counter_range_j",
    "price": "price_.*",
    "carbon": "carbon_.*",
    "cpu": "cpu_rows",
    "jobs": "nodes|cores_per_node|default_limit",
}
_TIME = r"\w*time\w*|date(_\w+)?|period|mtu|hourutc|ts|ds|t|arrival|start|(\w+_)?from|elapsed|1|index_level_0"
_LIMIT = r"(\w+_)?(power)?(cap|limit)(_\w+)?"
_POWER = r"\w*(power|watt|energy|joule)\w*|kw|mw|pwr|metric_id"
_RUNTIME = "run_?time|time_per_epoch|elapsed(raw|_raw)?|duration|execution_time|seconds"
_PROGRAM = "application|app|benchmark|workload|program|command|comm|exe|job_?name|name"
_PRICE, _CARBON = r"\w*(price|tariff|cost)\w*|lmp(_\w+)?", r"\w*(carbon|co2|co₂|intensity|emission|moer)\w*"
_PROCESS = "process|pid|process_id|job|job_?id|task|container"
_QUANTITIES = {"W": "power", "J": "energy"}
_TARIFF_UNITS = {"price": r"([$£€¥]|\b[A-Z]{3}|\bct|\bp) ?/ ?[kM]Wh", "carbon": r"\b(k?g|lbs?) ?/ ?[kM]Wh"}
# The first format whose patterns each match a column is selected.
_COLUMN_PATTERNS = [
    ("topology", ["from_type"]),
    ("workflow", ["parents?|depends_on|dependencies|predecessors|after", _RUNTIME]),
    ("jobs", ["submit|submit_time|submission_time|submitted"]),
    ("jobs", ["nnodes|allocnodes|nodes|num_nodes|alloctres", f"{_RUNTIME}|end|end_time"]),
    ("sweep", [_LIMIT, _RUNTIME]),
    ("sweep", [_LIMIT, "time", _PROGRAM]),
    ("cpu", ["cpu|cpu_?time|cpu_seconds(_total)?|cpu_total", _PROCESS]),
    ("gpu", ["gpu_?time|gpu_seconds(_total)?|gpu_total", _PROCESS]),
    ("demand", [_TIME, r"counts?|requests(_\w+)?|hits|arrivals|[rq]ps"]),
    ("price", [_TIME, _PRICE]),
    ("carbon", [_TIME, _CARBON]),
    ("meter", [_TIME, r"power_draw\w*|energy|joules|metric_id"]),
    ("meter", ["entity_id", "state", "last_changed"]),  # Home Assistant's history
    ("cap", [_TIME, _LIMIT]),
    ("pue", [_TIME, r"\w*effectiveness"]),
    ("meter", [_TIME, _POWER]),
    ("pue", [_TIME, "pue"]),
    ("processes", ["start(_?time|_date|ed)?|begin", f"end(_?time|_date|ed)?|stop|finish(ed)?|complete|{_RUNTIME}"]),
    ("catalogue", [_PROGRAM, _POWER]),
    ("demand", [_TIME]),
]
_FILE_NAME_PATTERNS = {"price": _PRICE, "carbon": _CARBON, "cap": _LIMIT, "meter": r"\w*meter\w*"}
_HEADER_NAMES = (
    *("time", "timestamp", "date", "start", "end", "count", "requests", "watts", "power", "price", "carbon"),
    *("application", "program", "process", "cap", "runtime", "task", "parents", "job_id", "nodes", "from", "to"),
    "mtu",
)
_JSON_START_BYTES = 16
_MAX_KEY_COLUMNS = 4  # dates in a later column are an attribute, not the time of a series
_MIN_METER_ROWS = 100  # a shorter table of times and watts is a cap schedule


def detect_format(path: Path, options: Collection[str]) -> str:
    """Return the name of the format of `path`. `options` are the names of the reader options that are set.

    Raises:
        InputError: If the file is unreadable, or matches no format.
    """
    suffix, head = get_format_suffix(path), read_prefix(path)
    if suffix == ".toml":
        raise InputError("this file holds settings, not data. Inspect the files that it names.", file=path)
    for name, pattern in _OPTION_PATTERNS.items():
        if any(re.fullmatch(pattern, key) for key in options):
            return name
    if suffix in (".xml", ".dax", ".yml", ".yaml") or re.match(rb"(\xef\xbb\xbf)?\s*<", head):
        return "workflow"
    if _is_slurm_export(suffix, head):
        return "jobs"
    if suffix == ".json" and b'"resultType"' not in head:
        return "workflow"
    if suffix == ".swf":
        return "jobs"
    try:
        table = read_table(path, _HEADER_NAMES)
    except InputError:
        if _is_job_log(path, head):
            return "jobs"
        raise
    format_name = detect_tariff(table) or _detect_from_columns(table)
    if "cap_column" in options and format_name != "sweep":
        return "sweep" if any(re.search(_RUNTIME, normalize_name(column)) for column in table.columns) else "cap"
    if (
        format_name in (None, "demand")
        and not {"time", "timestamp"} & _collect_names(table)
        and _is_job_log(path, head)
    ):
        return "jobs"
    if format_name is None:
        raise InputError(
            f"the columns {table.format_columns()} match no format that Joulery reads. "
            f"Specify one with {format_option('format')} to see which columns are missing.",
            file=path,
        )
    return format_name


def _detect_from_columns(table: Table) -> str | None:
    if is_nextflow_trace(table.columns):
        return "processes"
    names = _collect_names(table)
    name, patterns = _match_rule(names)
    if name is None and any(map(table.has_dates, table.columns[:_MAX_KEY_COLUMNS])):
        name, patterns = _match_rule(names | {"date"})
    is_interval_table = name == "processes" and not any(re.fullmatch(f"{_PROCESS}|{_PROGRAM}", key) for key in names)
    if patterns not in ([], [_TIME], [_TIME, _POWER]) and not is_interval_table:
        return name
    # Times with a value or a power column are ambiguous, so the file name decides.
    stem = normalize_name(table.path.name.split(".")[0])
    file_name_format = next((key for key, pattern in _FILE_NAME_PATTERNS.items() if re.fullmatch(pattern, stem)), None)
    return file_name_format or (
        "cap" if name == "meter" and len(table.columns) == 2 and len(table.head) < _MIN_METER_ROWS else name
    )


def _collect_names(table: Table) -> set[str]:
    """Return the normalized headers, the roles in the `columns` option, and the quantities that units imply."""
    names = {name for column in table.columns for name in split_header(column).names}
    names |= set(map(normalize_name, table.options.columns))
    for unit in [*map(table.get_header_unit, table.columns), table.options.unit or ""]:
        if quantity := _QUANTITIES.get(get_si_unit(unit) or ""):
            names.add(quantity)
    for text in [*table.columns, table.options.unit or ""]:
        names |= {quantity for quantity, pattern in _TARIFF_UNITS.items() if re.search(pattern, text)}
    return names


def _match_rule(names: Collection[str]) -> tuple[str | None, list[str]]:
    """Return the first rule of `_COLUMN_PATTERNS` whose patterns each match one of `names`."""
    for format_name, patterns in _COLUMN_PATTERNS:
        if all(any(re.fullmatch(pattern, name) for name in names) for pattern in patterns):
            return format_name, patterns
    return None, []


def _is_slurm_export(suffix: str, head: bytes) -> bool:
    """Detect Slurm's JSON and squeue's text, whose columns also match other formats."""
    if suffix not in (".jsonl", ".ndjson") and b"{" in head[:_JSON_START_BYTES]:
        from flows.ingest.slurm.json_export import is_slurm_json

        return is_slurm_json(head)
    headers = (set(re.split(rb"[\s|,;\"]+", line)) for line in head.upper().removeprefix(BOM_UTF8).splitlines()[:10])
    return any({b"JOBID", b"NODES"} <= names and names & {b"ST", b"STATE"} for names in headers)


def _is_job_log(path: Path, head: bytes) -> bool:
    """Detect SWF and sacct's native layouts. The imports are slow, and most tables are detected without them."""
    from flows.ingest.formats.swf import is_swf
    from flows.ingest.job_rows import split_lines
    from flows.ingest.slurm.sacct_layout import parse_sacct_layout

    if b"\n" not in head.strip():
        return is_swf([head.decode(errors="replace")])
    lines = split_lines(path, head[: head.rindex(b"\n")])
    return is_swf(lines.to_pylist()) or parse_sacct_layout(path, lines, lines.to_pylist()) is not None
