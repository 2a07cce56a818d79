"""Compares every public trace with reference values from the standard library's parsers."""

import csv
import gzip
import json
import re
from collections import Counter, defaultdict
from datetime import datetime
from statistics import median

import pytest
from pytest import approx

from flows import InputError, inspect_file
from flows.ingest.formats.demand import read_demand
from flows.ingest.formats.demand_columns import Trace
from flows.ingest.formats.meter import MeterLog, read_meter
from flows.ingest.formats.sweep import SweepFormat, read_sweep


@pytest.fixture
def data_directory(shared):
    return shared / "data"


def read_records(path, **dialect):
    with path.open(newline="") as file:
        return list(csv.DictReader(file, skipinitialspace=True, **dialect))


def list_files(directory, pattern):
    paths = sorted(directory.glob(pattern))
    assert paths
    return paths


@pytest.mark.parametrize(
    ("name", "time", "count", "step_s", "gaps"),
    [
        ("twitter_2021_per_second.csv", "time", "count", 1, (0, 0)),
        ("worldcup98_per_minute.csv", "period", "count", 60, (7, 600)),
        ("marenostrum3_2015_90s.csv", "1", "2", 90, (3, 540)),
    ],
)
def test_count_traces_match_reference(data_directory, name, time, count, step_s, gaps):
    rows = read_records(data_directory / "demand" / name, fieldnames=["1", "2"] if time == "1" else None)
    known = {row[time]: float(row[count]) for row in rows if row[count].strip() != "NaN"}
    inspection = inspect_file(data_directory / "demand" / name)
    assert (inspection.rows, inspection.step_s, (inspection.gaps.count, inspection.gaps.total_s)) == (
        len(rows),
        step_s,
        gaps,
    )
    assert (inspection.figures["total"], inspection.figures["most_in_a_step"]) == approx(
        (sum(known.values()), max(known.values()))
    )


def test_request_logs_match_reference(data_directory):
    azure, mooncake = (
        data_directory / "demand/AzureLLMInferenceTrace_conv.csv",
        data_directory / "demand/mooncake_conversation_trace.jsonl",
    )
    timestamps = [datetime.fromisoformat(row["TIMESTAMP"][:19]) for row in read_records(azure)]
    seconds = [(timestamp - timestamps[0]).seconds for timestamp in timestamps]
    ticks = [round(json.loads(line)["timestamp"] / 3000) for line in mooncake.read_text().splitlines()]
    for path, steps in [(azure, Counter(seconds)), (mooncake, Counter(ticks))]:
        assert read_demand(Trace(demand=path)).values["requests"].tolist() == [
            steps[index] for index in range(max(steps))
        ]


def test_carbon_traces_match_reference(data_directory):
    for name, column, options, grams in [
        ("gb_ci.csv", "Carbon Intensity", {}, 1),
        ("watttime_example.csv", "Caiso_North", {"carbon_unit": "lb/MWh"}, 0.45359237),
    ]:
        values = [float(row[column]) * grams for row in read_records(data_directory / "grid" / name)]
        inspection = inspect_file(data_directory / "grid" / name, **options)
        assert (inspection.format, inspection.rows, inspection.left_out) == ("carbon", len(values), {})
        assert [inspection.figures[f"{end}_g_per_kwh"] for end in ("least", "most")] == approx(
            [min(values), max(values)]
        )


def check_sweep(path, points, **options):
    """Compare a sweep with `points`: the application, cap, power and runtime of each row."""
    expected, actual = defaultdict(list), {}
    for name, cap_w, power_w, runtime_s in points:
        if power_w > 0:
            expected[name, cap_w].append((power_w, runtime_s))
    for sweep in read_sweep(path, SweepFormat(**options)).sweeps:
        for cap_w, power_w, runtime_s in zip(sweep.cap_w, sweep.power_w, sweep.runtime_s, strict=True):
            actual[sweep.application, cap_w] = [power_w, runtime_s]
    assert actual == {key: approx([*map(median, zip(*runs, strict=True))]) for key, runs in expected.items()}


def test_sweeps_match_reference(data_directory):
    for path in list_files(data_directory, "caps/zeus/*"):
        rows = [list(row.values()) for row in read_records(path)]
        check_sweep(path, [("/".join(row[:4]), float(row[4]), float(row[6]), float(row[5])) for row in rows])
    for path in list_files(data_directory, "caps/ecp_cpu_gpu/*"):
        cap, energy = (f"{path.stem[-3:].upper()}{rest}" for rest in (" Cap (W)", "_E (J)"))
        rows = [[float(row[name]) for name in (cap, energy, "Runtime (s)")] for row in read_records(path)]
        check_sweep(path, [(path.stem, w, j / s, s) for w, j, s in rows], cap_column=cap, energy_column=energy)
    points = [
        (f"{row['Benchmark']}/{row['Program']}", float(row["PowerLimit"]), float(row["Package"]), float(row["Time"]))
        for row in read_records(data_directory / "caps/rapl_benchmarks.csv")
    ]
    points = [(name, 200 if w < 0 else w, 1000 * j / ms, ms / 1000) for name, w, j, ms in points]
    check_sweep(
        data_directory / "caps/rapl_benchmarks.csv", points, energy_column="Package", runtime_unit="ms", uncapped_w=200
    )


def test_meters_match_reference(data_directory):
    wall, smi = "wattmetre_power_watt", "power.draw [W]"
    for name, reading in [
        ("grid5000/solo_cpu/g5k_metrics.csv", lambda row: row[wall]),
        (
            "grid5000/corun_is_mg/kwollect-scaphandre_scaphandre.csv",
            lambda row: row["metric_id"] == wall and row["value"],
        ),
        ("nvidia-smi_a100_burst.csv", lambda row: row[smi].removesuffix(" W")),
    ]:
        watts = [float(cell) for cell in map(reading, read_records(data_directory / "meter" / name)) if cell]
        inspection = inspect_file(data_directory / "meter" / name)
        assert (inspection.format, inspection.rows - sum(inspection.left_out.values())) == ("meter", len(watts))
        assert read_meter(MeterLog(meter=data_directory / "meter" / name)).meter.watts.tolist() == watts


def test_processes_match_reference(data_directory):
    rows = read_records(path := data_directory / "meter/grid5000/solo_cpu/processes.csv")
    inspection = inspect_file(path)
    assert inspection.figures == {"processes": len(rows), "programs": sorted({row["program"] for row in rows})}
    assert inspection.span.length_s == approx(max(float(row["end"]) for row in rows) - float(rows[0]["start"]))


def check_jobs(path, rows, runtimes_s):
    inspection = inspect_file(path)
    positive_runtimes_s = [runtime for runtime in runtimes_s if runtime > 0]
    assert (inspection.format, inspection.rows, inspection.figures["jobs"]) == (
        "jobs",
        len(rows),
        len(positive_runtimes_s),
    )
    assert inspection.figures["median_runtime_s"] == median(positive_runtimes_s)


def parse_duration_s(text):
    *days, hours, minutes, seconds = map(int, re.split("[-:]", text))
    return 86400 * sum(days) + 3600 * hours + 60 * minutes + seconds


def test_job_logs_match_reference(data_directory):
    for path in list_files(data_directory, "jobs/*.swf*"):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        rows = [row for line in content.splitlines() if (row := line.split()) and not row[0].startswith(b";")]
        check_jobs(path, rows, [float(row[3]) for row in rows if max(float(row[4]), float(row[7])) > 0])
    rows = read_records(path := data_directory / "jobs/nrel_eagle_sample.csv")
    check_jobs(path, rows, [float(row["run_time"]) for row in {str(row): row for row in rows}.values()])
    rows = read_records(path := data_directory / "jobs/sacct/slurm2sql_steps.csv", delimiter="|")
    check_jobs(path, rows, [parse_duration_s(row["Elapsed"]) for row in rows if "." not in row["JobID"]])
    rows = (path := data_directory / "jobs/sacct/xdmod_phillips.log").read_text().splitlines()
    check_jobs(path, rows, [parse_duration_s(row.split("|")[14]) for row in rows])
    for path in list_files(data_directory, "jobs/sacct/archer2/*"):
        rows = [line.split() for line in path.read_text().splitlines() if line[:1].isdigit()]
        check_jobs(path, rows, [float(rows[0][3])])


def test_workflows_match_reference(data_directory):
    for path in list_files(data_directory, "workflows/*/*"):
        text = path.read_text()
        pattern = r'runtime="([^"]*)"' if path.suffix == ".xml" else r'"runtime(?:InSeconds)?": *([-\d.e]+)'
        runtimes_s = [max(float(runtime), 0) for runtime in re.findall(pattern, text)]
        figures = inspect_file(path).figures
        assert (figures["tasks"], figures["total_runtime_s"]) == (len(runtimes_s), approx(sum(runtimes_s))), path.name


@pytest.mark.parametrize(
    ("name", "format", "cause"),
    [
        ("caps/ecp_cpu_gpu/CRADL_cap_cpu.csv", None, "'CPU Cap .W.', 'GPU Cap .W.'.*Setting: cap_column. Use"),
        ("caps/rapl_benchmarks.csv", None, "'Package'.*energy_column.*Setting: power_column. Use"),
        ("caps/specpower_results.csv", None, "'Test_Sponsor', 'SPEC_License'.*no format"),
        ("grid/watttime_example.csv", "carbon", "unit of column.*is unknown.*carbon_unit"),
        ("meter/grid5000/corun_is_mg/runs.csv", None, "no column 'process'"),
        ("meter/grid5000/corun_is_mg/scaphandre-process_scaphandre.csv", "meter", "column 'device'|alternate"),
        ("meter/prometheus_query_range.json", None, "saved reply of Prometheus"),
    ],
)
def test_unsupported_trace_error_names_cause(data_directory, name, format, cause):
    with pytest.raises(InputError, match=cause):
        inspect_file(data_directory / name, format)
