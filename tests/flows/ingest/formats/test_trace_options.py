"""Units, column roles and error fixes of the demand, process, workflow and sweep readers."""

import json

import numpy as np
import pandas as pd
import pytest

from flows import InputError
from flows.ingest.formats.demand import read_demand
from flows.ingest.formats.demand_columns import Trace
from flows.ingest.formats.processes import read_processes
from flows.ingest.formats.workflow import read_workflow
from flows.ingest.tables.times import TimeFormat
from flows.input_file import FileOptions, attach_options
from flows.inspection import inspect_file

EPOCH_S = 1_799_920_800
UNITS_S = {"ms": 1e-3, "s": 1, "min": 60}


def write_table(directory, header, rows, separator=","):
    path = directory / "input.csv"
    path.write_text("\n".join(separator.join(map(str, row)) for row in [header.split(","), *rows]) + "\n")
    return path


def set_options(path, **options):
    return attach_options(path, FileOptions(**options))


def get_fix(path, format=None, **options):
    with pytest.raises(InputError) as raised:
        inspect_file(path, format, **options)
    return raised.value.fix


def read_counts(path, **options):
    demand = read_demand(Trace(demand=set_options(path, **options)))
    return {name: values.tolist() for name, values in demand.values.items()}


def read_lifetimes(path, **options):
    return read_processes(set_options(path, **options), TimeFormat(), None, 0).processes


def get_case_path(shared, case):
    (path,) = (shared / "cases/files" / case).iterdir()
    return path


def test_qwen_trace_is_in_seconds(shared):
    assert inspect_file(get_case_path(shared, "llm-trace-seconds-as-ms")).span.length_s == 7200


@pytest.mark.parametrize("case", ["duration-ms-as-seconds", "nextflow-trace-refused"])
def test_raw_nextflow_trace_is_detected(shared, case):
    path = get_case_path(shared, case)
    lifetimes = read_lifetimes(path)
    assert (lifetimes.end_s - lifetimes.start_s).tolist() == [600] * 4
    assert inspect_file(path).figures == {"processes": 4, "programs": ["align"]}


def test_dax_cores_come_from_executable(shared):
    figures = inspect_file(get_case_path(shared, "dax-3")).figures
    assert (figures["most_cores"], figures["transferred_bytes"]) == (8, 5e9)


def test_dax_job_profile_overrides_executable(tmp_path):
    profile = '<profile namespace="{}" key="{}">{}</profile>'.format
    (path := tmp_path / "w.dax").write_text(
        f'<adag><executable name="x">{profile("pegasus", "cores", 8)}{profile("pegasus", "runtime", 5)}</executable>'
        f'<job id="a" name="x">{profile("env", "CORES", 3)}</job>'
        f'<job id="b" name="x">{profile("condor", "request_cpus", 2)}</job>'
        '<job id="c" name="x" namespace="other" runtime="7"/></adag>'
    )
    workflow, _ = read_workflow(path)
    assert (workflow.cores.tolist(), workflow.runtime_s.tolist()) == ([8, 2, 1], [5, 5, 7])
    with pytest.raises(InputError, match="'unit' does not apply"):
        read_workflow(set_options(path, unit="ms"))


def write_wfformat(directory, version, producer, size_key="size"):
    tasks = [
        {"name": "a", "runtime": 1, "files": [{"link": "output", "name": "f", size_key: 7}]},
        {"name": "b", "runtime": 1, "parents": ["a"], "files": [{"link": "input", "name": "f", size_key: 7}]},
    ]
    document = {"schemaVersion": version, "wms": {"name": producer}, "workflow": {"tasks": tasks}}
    (path := directory / "w.json").write_text(json.dumps(document))
    return path


@pytest.mark.parametrize(
    ("version", "producer", "size_key", "unit", "expected_bytes"),
    [
        ("1.0", "Makeflow", "size", None, 7000),
        ("1.3", "Nextflow", "size", None, 7000),
        ("1.3", "Pegasus", "size", None, 7),
        ("1.4", "Makeflow", "sizeInBytes", None, 7),
        ("1.3", "Makeflow", "size", "B", 7),
    ],
)
def test_wfformat_size_unit(tmp_path, version, producer, size_key, unit, expected_bytes):
    path = write_wfformat(tmp_path, version, producer, size_key)
    assert inspect_file(path, unit=unit).figures["transferred_bytes"] == expected_bytes


@pytest.mark.parametrize("producer", [None, "WfCommons"])
def test_wfformat_without_runtime_system_requires_unit(tmp_path, producer):
    path = write_wfformat(tmp_path, "1.3", producer)
    assert inspect_file(path, **get_fix(path)).figures["transferred_bytes"] == 7000


def test_pegasus_sizes_match_across_schema_versions(shared):
    directory = shared / "data/workflows"
    paths = [*directory.glob("wfformat-old/*"), directory / "wfformat-1.5/montage-chameleon-2mass-005d-001.json"]
    assert [read_workflow(path)[0].size_bytes.sum() for path in paths] == [549_181_584] * 5


def test_task_table_roles_and_unit(tmp_path):
    path = write_table(tmp_path, "step,wall,needs,threads", [("a", 1500, "", 2), ("b", 500, "a", 4)])
    columns = {"task": "step", "runtime": "wall", "parents": "needs", "cores": "threads"}
    figures = inspect_file(path, columns=columns, unit="ms").figures
    assert (figures["total_runtime_s"], figures["most_cores"], figures["edges"]) == (2, 4, 1)


def test_default_nextflow_trace_excludes_queue_wait(tmp_path):
    rows = [
        (1, "45/ab", 11, "align (s 1)", "COMPLETED", "2027-01-14 10:00:00.000", "1h 2m 3s", "1m 3s"),
        (2, "46/ab", 12, "NF:sort (1)", "COMPLETED", "2027-01-14 10:00:00.000", "5.5s", "500ms"),
        (3, "47/ab", 13, "report", "ABORTED", "2027-01-14 10:00:00.000", "-", "-"),
    ]
    lifetimes = read_lifetimes(
        write_table(tmp_path, "task_id,hash,native_id,name,status,submit,duration,realtime", rows, "\t")
    )
    assert lifetimes.programs == ["align", "NF:sort"]
    assert (lifetimes.start_s - EPOCH_S).tolist() == [3660, 5]
    assert (lifetimes.end_s - EPOCH_S).tolist() == [3723, 5.5]


@pytest.mark.parametrize(
    ("start", "duration"),
    [(EPOCH_S * 1000, 600_000), (EPOCH_S, 600_000), ("2027-01-14 10:00", 600_000), ("2027-01-14 10:00", 600)],
)
def test_unitless_duration_requires_unit(tmp_path, start, duration):
    path = write_table(tmp_path, "process,start,duration", [("a", start, duration)])
    lifetimes = read_lifetimes(path, **get_fix(path))
    assert (lifetimes.start_s.tolist(), lifetimes.end_s.tolist()) == ([EPOCH_S], [EPOCH_S + 600])


@pytest.mark.parametrize(("header", "last_cell"), [("process,start,end", 5000), ("process,start,duration", 3000)])
def test_unit_applies_to_elapsed_process_times(tmp_path, header, last_cell):
    lifetimes = read_lifetimes(write_table(tmp_path, header, [("a", 2000, last_cell)]), unit="ms")
    assert (lifetimes.start_s.tolist(), lifetimes.end_s.tolist()) == ([2], [5])


@pytest.mark.parametrize(("header", "cell"), [("wall_s", 600), ("until", EPOCH_S + 600), ("until", "2027-01-14 10:10")])
def test_end_or_duration_role_is_suggested(tmp_path, header, cell):
    path = write_table(tmp_path, f"process,start,{header}", [("a", "2027-01-14 10:00", cell)])
    assert read_lifetimes(path, **get_fix(path, "processes")).end_s.tolist() == [EPOCH_S + 600]


def test_unitless_cpu_time_requires_unit(tmp_path):
    path = write_table(tmp_path, "time,pid,cpu_time", [(0, 1, 0.5), (1, 1, 0.25)])
    assert inspect_file(path, **get_fix(path)).figures["cpu_time_s"] == 0.75
    assert inspect_file(path, unit="ms").figures["cpu_time_s"] == pytest.approx(0.00075)
    with pytest.raises(InputError, match="percent"):
        inspect_file(write_table(tmp_path, "time,pid,%CPU", [(0, 1, 50), (1, 1, 25)]))


def test_where_selects_sacct_processes(tmp_path):
    path = write_table(tmp_path, "JobID,JobName,Start,End", [(1, "a", 0, 5), (2, "b", 1, 9)], "|")
    assert read_lifetimes(path, where={"JobName": "b"}).end_s.tolist() == [9]


@pytest.mark.parametrize("header", ["timestamp,input_length,hash_ids", "time,prompt_tokens,status"])
def test_request_log_in_milliseconds_requires_unit(tmp_path, header):
    times_ms = [0, *np.sort(np.random.default_rng(0).integers(0, 600_000, 900)), 600_000]
    path = write_table(tmp_path, header, [(time_ms, 5, 7) for time_ms in times_ms])
    assert inspect_file(path, **get_fix(path)).span.length_s == 600


@pytest.mark.parametrize("offset_s", [0, 17, 30])
def test_unnamed_series_are_not_mixed(tmp_path, offset_s):
    rows = [(60 * step + offset_s * index, host, 5 + index) for step in range(20) for index, host in enumerate("ab")]
    path = write_table(tmp_path, "time,host,count", rows)
    assert read_counts(path, **get_fix(path)) == {"a": [5] * 20, "b": [6] * 20}
    assert read_counts(path, where={"host": "b"}) == {"count": [6] * 20}


def test_second_label_extends_series_role(tmp_path):
    rows = [(60 * step, name, code, code // 100) for step in range(9) for name in "ab" for code in (200, 500)]
    path = write_table(tmp_path, "time,service,code,count", rows)
    assert read_counts(path, **get_fix(path)) == {
        "a/200": [2] * 9,
        "a/500": [5] * 9,
        "b/200": [2] * 9,
        "b/500": [5] * 9,
    }


def test_weekday_label_is_not_a_series(tmp_path):
    rows = [(day.date(), day.day_name(), 5) for day in pd.date_range("2027-01-01", periods=30)]
    assert read_counts(write_table(tmp_path, "date,weekday,count", rows)) == {"count": [5] * 30}


def test_value_role_selects_and_adds_columns(tmp_path):
    path = write_table(tmp_path, "time,reads,writes", [(60 * step, 2, 3) for step in range(12)])
    assert read_counts(path, **get_fix(path)) == {"reads": [2] * 12}
    assert read_counts(path, columns={"value": "reads+writes"}) == {"reads + writes": [5] * 12}
    assert read_counts(path, columns={"rate": "reads"}) == {"reads": [120] * 12}
    assert read_counts(path, columns={"value": "reads"}, unit="req/h") == {"reads": [pytest.approx(2 / 60)] * 12}


def test_time_role_is_suggested(tmp_path):
    path = write_table(tmp_path, "count,offset", [(9 - step, 60 * step) for step in range(9)])
    assert inspect_file(path, "demand", **get_fix(path, "demand")).step_s == 60


@pytest.mark.parametrize(
    ("unit", "message"), [("kW", "not a unit of time"), ("s", "conflicts"), ("5min", "Remove unit")]
)
def test_invalid_demand_unit_is_rejected(tmp_path, unit, message):
    with pytest.raises(InputError, match=message):
        read_counts(write_table(tmp_path, "time_ms,count", [(0, 1), (1000, 2)]), unit=unit)


def test_trace_without_times_uses_row_interval(shared):
    path = shared / "data/demand/google2019_usage_month.csv.gz"
    assert get_fix(path, "demand") == {"unit": "INTERVAL"}
    inspection = inspect_file(path, "demand", unit="5min", **get_fix(path, "demand", unit="5min"))
    assert (inspection.span.length_s, inspection.figures["series"]) == (28 * 86400, ["avg_cpu"])


def test_process_role_is_suggested(shared):
    path = shared / "data/meter/grid5000/corun_is_mg/runs.csv"
    assert inspect_file(path, **get_fix(path)).figures["processes"] == len(pd.read_csv(path))


@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_sweep_fixes_select_capped_device(shared, device):
    path = shared / f"data/caps/ecp_cpu_gpu/CRADL_cap_{device.lower()}.csv"
    columns = get_fix(path)["columns"]
    columns |= get_fix(path, columns=columns)["columns"]
    assert columns == {"cap": f"{device} Cap (W)", "energy": f"{device}_E (J)"}
    assert inspect_file(path, columns=columns).figures["most_cap_w"] == {"CPU": 540, "GPU": 250}[device]


def test_sweep_runtime_in_milliseconds_requires_unit(shared):
    path, columns = shared / "data/caps/rapl_benchmarks.csv", {"energy": "Package"}
    expected = inspect_file(path, energy_column="Package", runtime_unit="ms").figures
    assert inspect_file(path, columns=columns, **get_fix(path, columns=columns)).figures == expected


@pytest.mark.parametrize("seed", range(25))
def test_random_demand_layout_preserves_counts(tmp_path, seed):
    rng = np.random.default_rng(seed)
    counts, unit = rng.integers(1, 99, (2, 15)), rng.choice([*UNITS_S]).item()
    zone = rng.choice(["", "", "UTC", "Asia/Kolkata", "America/New_York"]).item()
    has_header_unit, is_rate = rng.random(2) < 0.5
    times = [
        pd.Timestamp(EPOCH_S + 120 * step, unit="s", tz=zone).isoformat() if zone else round(120 * step / UNITS_S[unit])
        for step in range(15)
    ]
    rows = [
        (time, name, counts[index, step] / (2 if is_rate else 1))
        for index, name in enumerate("ab")
        for step, time in enumerate(times)
    ]
    time_header = f"time ({unit})" if has_header_unit and not zone else "time"
    header = f"{time_header},shard,{'requests/min' if is_rate else 'count'}"
    path = write_table(tmp_path, header, [rows[index] for index in rng.permutation(30)], rng.choice([*",;\t"]))
    options = {} if zone or has_header_unit else {"unit": unit}
    options |= get_fix(path, "demand", **options)
    assert read_counts(path, **options) == {"a": counts[0].tolist(), "b": counts[1].tolist()}
    assert inspect_file(path, "demand", **options).step_s == 120


@pytest.mark.parametrize("seed", range(25))
def test_random_process_layout_preserves_lifetimes(tmp_path, seed):
    rng = np.random.default_rng(seed)
    starts_s, durations_s = EPOCH_S + 60 * rng.integers(0, 50, 6), 60 * rng.integers(1, 30, 6)
    unit, start_format, has_header_unit = rng.choice([*UNITS_S]).item(), rng.integers(3), rng.random() < 0.5
    dates = [pd.Timestamp(start_s, unit="s", tz="Europe/Berlin").isoformat() for start_s in starts_s]
    starts = [starts_s, starts_s * 1000, dates][start_format]
    rows = zip("abcdef", starts, (durations_s / UNITS_S[unit]).round().astype(int), strict=True)
    header = f"wall ({unit})" if has_header_unit else "wall"
    path = write_table(tmp_path, f"run,launched,{header}", rows, rng.choice([*",;\t"]))
    columns = {"process": "run", "start": "launched", "duration": header}
    lifetimes = read_lifetimes(path, columns=columns, unit=None if has_header_unit else unit)
    assert lifetimes.start_s.tolist() == starts_s.tolist()
    assert (lifetimes.end_s - lifetimes.start_s).round(3).tolist() == durations_s.tolist()
