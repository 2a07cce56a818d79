"""Round trips of each table format through each common layout, container, time format and unit."""

import csv
import gzip
import io
import random
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from flows import InputError
from flows.ingest.formats.cap import read_cap_schedule
from flows.ingest.formats.catalogue import read_catalogue
from flows.ingest.formats.demand import read_demand
from flows.ingest.formats.demand_columns import Trace
from flows.ingest.formats.job_log import LogFormat, read_job_log
from flows.ingest.formats.meter import MeterLog, read_meter
from flows.ingest.formats.processes import read_processes
from flows.ingest.formats.processes_cpu import infer_process_list, read_cpu
from flows.ingest.formats.sweep import SweepFormat, read_sweep
from flows.ingest.formats.tariff import read_carbon, read_price
from flows.ingest.formats.topology import read_topology
from flows.ingest.formats.workflow_table import read_task_table
from flows.ingest.tables.times import TimeFormat
from flows.site.config import PowerSettings

START = datetime(2026, 10, 24, 23, 0, tzinfo=UTC)  # two hours before DST ends in Berlin
STEP_S = 1200
TIMESTAMPS = [START + timedelta(seconds=STEP_S * row) for row in range(12)]
VALUES = [1200.5, 13.25, 2400.0, 950.75, 1800.0, 7.5] * 2
SERIES = list(zip(TIMESTAMPS, VALUES, strict=True))
ARRIVALS = [START + timedelta(seconds=second) for second in sorted(random.Random(0).sample(range(14400), 150))]


def load_demand(path, **options):
    demand = read_demand(Trace(demand=path, **options))
    return [(demand.start_s + step * demand.step_s, value) for step, value in enumerate(*demand.values.values())]


def load_requests(path, **options):
    return load_demand(path, step="1h", **options)


def make_schedule_loader(reader):
    default_units = {"price_unit": "EUR/kWh", "carbon_unit": "g/kWh"}  # the test values are implausible without them
    return lambda path, **options: zip(*reader(path, PowerSettings(**default_units, **options))[1:3], strict=True)


def load_meter(path, **options):
    meter = read_meter(MeterLog(meter=path, **options)).meter
    return zip(meter.start_s, meter.watts, strict=True)


def load_sweep(path, **options):
    sweeps = read_sweep(path, SweepFormat(**options)).sweeps
    return [(s.application, *point) for s in sweeps for point in zip(s.cap_w, s.power_w, s.runtime_s, strict=True)]


def load_processes(path, **options):
    process_list = read_processes(path, TimeFormat(**options), None, 0.0)
    return zip(
        process_list.ids,
        process_list.processes.start_s,
        process_list.processes.end_s - process_list.processes.start_s,
        strict=True,
    )


def load_cpu(path, **options):
    format_options = TimeFormat(**options)
    process_list = infer_process_list(path, format_options)
    cpu_time, _ = read_cpu(path, format_options, process_list)
    return zip(cpu_time.start_s, process_list.ids[cpu_time.process], cpu_time.cpu_s, strict=True)


def load_jobs(path, **options):
    log = read_job_log(path, LogFormat(**options))
    return zip(
        log.jobs["job"], log.jobs["submit_s"] + log.origin_s, log.jobs["runtime_s"], log.jobs["nodes"], strict=True
    )


def load_tasks(path, **_):
    return [(task.name, task.runtime_s, " ".join(task.parents)) for task in read_task_table(path)[0]]


def load_cables(path, **_):
    graph, _ = read_topology(path, ["server", "edge"])
    return [(min(a, b), "server", max(a, b), "edge", gbps or "") for a, b, gbps in graph.edges(data="gbps")]


class Format(NamedTuple):
    read: object
    header: str
    rows: list
    unit: tuple = ()  # (column, alternative unit, factor from the default unit)
    expected: list | None = None  # defaults to `rows`


def add_row_ids(prefix, rows):
    return [(f"{prefix}{number}", *row) for number, row in enumerate(rows)]


HOURLY = [
    (TIMESTAMPS[3 * hour], sum((timestamp - START).seconds // 3600 == hour for timestamp in ARRIVALS))
    for hour in range(3)
]
FORMATS = {
    "demand": Format(load_demand, "time,requests", SERIES, ("requests", "thousands", 1e-3)),
    "requests": Format(
        load_requests, "time,path", [(timestamp, "/a" * (timestamp.second % 2)) for timestamp in ARRIVALS], (), HOURLY
    ),
    "cap": Format(make_schedule_loader(read_cap_schedule), "time,watts", SERIES, ("watts", "kW", 1e-3)),
    "price": Format(make_schedule_loader(read_price), "time,price", SERIES, ("price", "EUR/MWh", 1e3)),
    "carbon": Format(make_schedule_loader(read_carbon), "time,carbon", SERIES, ("carbon", "kg/kWh", 1e-3)),
    "meter": Format(load_meter, "time,watts", SERIES, ("watts", "kW", 1e-3)),
    "sweep": Format(
        load_sweep,
        "application,cap,power,runtime",
        [(name, cap, cap - 10.5, 2500.25 - cap) for name in ("cg", "stream copy") for cap in (100.0, 150.0, 200.0)],
        ("runtime", "ms", 1e3),
    ),
    "processes": Format(
        load_processes, "process,start,duration_s", add_row_ids("p", SERIES), ("duration_s", "ms", 1e3)
    ),
    "cpu": Format(
        load_cpu, "time,process,cpu_s", [(timestamp, "p", value) for timestamp, value in SERIES], ("cpu_s", "ms", 1e3)
    ),
    "catalogue": Format(
        lambda path, **_: read_catalogue(path)[0].items(),
        "program,power",
        add_row_ids("p", zip(VALUES)),
        ("power", "kW", 1e-3),
    ),
    "jobs": Format(
        load_jobs, "job,submit,runtime,nodes", add_row_ids("j", [(*row, 2) for row in SERIES]), ("runtime", "ms", 1e3)
    ),
    "tasks": Format(
        load_tasks,
        "task,runtime,parents",
        [("a", 1200.5, ""), ("b", 4.25, "a"), ("c", 30.0, ""), ("d", 7.5, "b c")],
        ("runtime", "ms", 1e3),
    ),
    "topology": Format(
        load_cables,
        "from,from_type,to,to_type,gbps",
        add_row_ids("a", [("server", "z", "edge", gbps) for gbps in (2.5, "", 10.0)]),
    ),
}
DATED = [name for name, sample in FORMATS.items() if any(isinstance(cell, datetime) for cell in sample.rows[0])]


def format_csv(
    header, rows, separator=",", number=str, time=lambda timestamp: f"{timestamp:%Y-%m-%d %H:%M:%S}", **dialect
):
    def format_cell(cell):
        return time(cell) if isinstance(cell, datetime) else number(cell) if isinstance(cell, float) else cell

    writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n", **dialect)
    writer.writerows([header.split(","), *([*map(format_cell, row)] for row in rows)])
    return text.getvalue()


def build_frame(header, rows):
    return pd.DataFrame([[None if cell == "" else cell for cell in row] for row in rows], columns=header.split(","))


def assert_round_trip(tmp_path, name, content, suffix=".csv", **options):
    path, sample = tmp_path / f"file{suffix}", FORMATS[name]
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    assert normalize_rows(sample.read(path, **options)) == normalize_rows(sample.expected or sample.rows)


def normalize_rows(rows):
    rows = [[cell.timestamp() if isinstance(cell, datetime) else cell for cell in row] for row in rows]
    return sorted([cell if isinstance(cell, str) else round(float(cell), 6) for cell in row] for row in rows)


def format_decimal_comma(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


LAYOUTS = {
    "clean": format_csv,
    "tabs": lambda *table: format_csv(*table, "\t"),
    "bars": lambda *table: format_csv(*table, "|"),
    "semicolons and decimal commas": lambda *table: format_csv(*table, ";", format_decimal_comma),
    "thousands commas": lambda *table: format_csv(*table, number="{:,}".format),
    "quotes": lambda *table: format_csv(*table, quoting=csv.QUOTE_ALL),
    "bom and crlf": lambda *table: "\ufeff" + format_csv(*table).replace("\n", "\r\n"),
    "case and spaces in headers": lambda header, rows: format_csv(
        header.title().replace(",", " , ").replace("_", " "), rows
    ),
    "title rows": lambda *table: "Hall 2, east\nExported,2027-02-01\n\n" + format_csv(*table),
    "empty rows": lambda *table: format_csv(*table).replace("\n", "\n\n,\n"),
    "no empty last cells": lambda header, rows: format_csv(
        f"{header},remark", [(*rows[0], "first"), *rows[1:]]
    ).replace(",\n", "\n"),
    "unsorted rows": lambda header, rows: format_csv(header, random.Random(1).sample(rows, len(rows))),
}
CONTAINERS = {
    ".csv.gz": lambda *table: gzip.compress(format_csv(*table).encode()),
    ".parquet": lambda *table: build_frame(*table).to_parquet(),
    ".jsonl": lambda *table: build_frame(*table).to_json(orient="records", lines=True, date_format="iso"),
}
TIMES = {
    "epoch seconds": lambda timestamp: int(timestamp.timestamp()),
    "epoch milliseconds": lambda timestamp: int(timestamp.timestamp()) * 1000,
    "day first": "{:%d/%m/%Y %H:%M:%S}".format,
    "month first": "{:%m/%d/%y %I:%M:%S %p}".format,
    "month names": "{:%d %b %Y %H:%M:%S}".format,
    "offsets across a change of clocks": lambda timestamp: timestamp.astimezone(ZoneInfo("Europe/Berlin")).isoformat(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_preserves_values(tmp_path, layout):
    for name, sample in FORMATS.items():
        assert_round_trip(tmp_path, name, LAYOUTS[layout](sample.header, sample.rows))


@pytest.mark.parametrize("name", ["demand", "cap", "price", "carbon", "meter", "processes", "cpu", "catalogue", "jobs"])
def test_space_separator_preserves_values(tmp_path, name):
    text = format_csv(FORMATS[name].header, FORMATS[name].rows, time=datetime.isoformat)
    assert_round_trip(tmp_path, name, text.replace(",", "   "))


@pytest.mark.parametrize("suffix", CONTAINERS)
def test_container_preserves_values(tmp_path, suffix):
    for name, sample in FORMATS.items():
        assert_round_trip(tmp_path, name, CONTAINERS[suffix](sample.header, sample.rows), suffix)


@pytest.mark.parametrize("spelling", TIMES)
def test_time_format_preserves_values(tmp_path, spelling):
    for name in DATED:
        assert_round_trip(tmp_path, name, format_csv(FORMATS[name].header, FORMATS[name].rows, time=TIMES[spelling]))


@pytest.mark.parametrize("name", DATED)
def test_split_date_and_time_columns_are_joined(tmp_path, name):
    header, rows = FORMATS[name][1:3]
    for column, pair in {
        "time": "Date,Time",
        "start": "start_date,start_time",
        "submit": "submit date,submit time",
    }.items():
        header = ",".join(pair if header_name == column else header_name for header_name in header.split(","))
    assert_round_trip(tmp_path, name, format_csv(header, rows, time="{:%d.%m.%Y@%H:%M:%S}".format).replace("@", ","))


@pytest.mark.parametrize("name", [name for name, sample in FORMATS.items() if sample.unit])
@pytest.mark.parametrize("location", ["header", "row", "cells"])
def test_unit_location_preserves_values(tmp_path, name, location):
    header, rows, (column, unit, factor) = FORMATS[name][1:4]
    column_index = header.split(",").index(column)
    rows = [
        (
            *row[:column_index],
            f"{row[column_index] * factor:.12g} {unit if location == 'cells' else ''}",
            *row[column_index + 1 :],
        )
        for row in rows
    ]
    unit_rows = (
        [[unit if header_name == column else "" for header_name in header.split(",")]] if location == "row" else []
    )
    assert_round_trip(
        tmp_path,
        name,
        format_csv(
            header.replace(column, f"{column.removesuffix('_s')} ({unit})") if location == "header" else header,
            unit_rows + rows,
        ),
    )


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"requests", "topology"}))
def test_duplicate_row_counts_once(tmp_path, name):
    header, rows = FORMATS[name][1:3]
    assert_round_trip(tmp_path, name, format_csv(header, [*rows, rows[1]]))


@pytest.mark.parametrize("name", DATED)
@pytest.mark.parametrize("order", [1, -1], ids=["oldest first", "newest first"])
def test_time_zone_resolves_dst_overlap(tmp_path, name, order):
    header, rows = FORMATS[name][1:3]
    text = format_csv(
        header, rows[::order], time=lambda timestamp: f"{timestamp.astimezone(ZoneInfo('Europe/Berlin')):%F %T}"
    )
    assert_round_trip(tmp_path, name, text, time_zone="Europe/Berlin")


@pytest.mark.parametrize("name", ["demand", "requests", "cap", "price", "carbon", "meter", "cpu"])
def test_dst_overlap_requires_time_zone(tmp_path, name):
    header, rows = FORMATS[name][1:3]
    with pytest.raises(InputError, match="time_zone"):
        assert_round_trip(
            tmp_path,
            name,
            format_csv(header, rows, time=lambda timestamp: f"{timestamp.astimezone(ZoneInfo('Europe/Berlin')):%F %T}"),
        )


@pytest.mark.parametrize("name", DATED)
def test_ambiguous_date_order_requires_day_first(tmp_path, name):
    header, rows = FORMATS[name][1:3]
    with pytest.raises(InputError, match=r"line 2.*day_first"):
        assert_round_trip(
            tmp_path,
            name,
            format_csv(header, rows, time=lambda timestamp: f"{timestamp - timedelta(days=20):%d/%m/%Y %T}"),
        )


@pytest.mark.parametrize("name", ["demand", "cap", "price", "carbon", "meter"])
@pytest.mark.parametrize(("cell", "point", "comma"), [("1,200", 1200, 1.2), ("1.200", 1.2, 1200)])
def test_ambiguous_number_requires_decimal_mark(tmp_path, name, cell, point, comma):
    path, sample = tmp_path / "file.csv", FORMATS[name]
    path.write_text(format_csv(sample.header, [(timestamp, cell) for timestamp in TIMESTAMPS], ";"))
    with pytest.raises(InputError, match=r"line 2.*decimal_mark"):
        sample.read(path)
    for mark, value in [("point", point), ("comma", comma)]:
        assert np.unique([row[1] for row in sample.read(path, decimal_mark=mark)]).tolist() == [value]
