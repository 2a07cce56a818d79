"""Synthetic files in the shapes that dashboards, spreadsheets, data frames, markets and meters export."""

import pandas as pd
import pytest

from flows import InputError, inspect_file
from flows.ingest.formats.sweep import read_sweep
from flows.ingest.formats.topology import read_topology
from flows.ingest.tables.cells import NumberFormat
from flows.workloads.batch import inputs as batch_inputs
from flows.workloads.batch.config import BatchSettings
from flows.workloads.workflows import inputs as workflows_inputs
from flows.workloads.workflows.config import WorkflowSettings

HOURS = pd.date_range("2027-01-13 10:00", periods=12, freq="h")
JOBS = "job,name,submit,runtime,nodes\n1,a,0,60,1\n"


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, name="file.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write_text


@pytest.fixture
def inspect_hourly(write_file):
    def inspect_rows(format, header, row, **options):
        rows = [row.format(t=time, end=time + pd.Timedelta(hours=1), n=n) for n, time in enumerate(HOURS, 1)]
        return inspect_file(write_file("\n".join([header, *rows, ""])), format, **options)

    return inspect_rows


@pytest.mark.parametrize(
    ("header", "row", "step_total"),
    [
        ('"Time","{path=""/s""}"', "{t},5", 5),
        ("Time,GET /report/day", "{t},5", 5),
        ("Time,job:requests:rate5m", "{t},5", 5 * 3600),
        ("Time,rate(requests[5m]) * 60", "{t},5", 5 * 60),
        ("Time,api", "{t},1.5K req/s", 1500 * 3600),
        ("Time,api", "{t},5 ops/s", 5 * 3600),
        ("Time,200", "{t},5", 5),
        ("Time,Thousand Oaks", "{t},5", 5),
        ("Time,Thousand Requests", "{t},5", 5000),
        (",0", "{t},5", 5),
        (",Unnamed: 0,time,api", "{n},{n},{t},5", 5),
        ("time,index", "{t},5", 5),
        ("Datum;Uhrzeit;Anfragen", "{t:%d.%m.%Y;%H:%M};5", 5),
        ("Time,Requests", "{t:%d-%b-%y %H:%M},5", 5),
        ("Date,Hour Ending,Requests", "{t:%Y-%m-%d},{end:%H:%M},5", 5),
    ],
)
def test_demand_export_gives_expected_total(inspect_hourly, header, row, step_total):
    inspection = inspect_hourly("demand", header, row)
    assert (inspection.span.start, inspection.step_s, inspection.figures["total"]) == (
        "2027-01-13T10:00:00",
        3600,
        12 * step_total,
    )


@pytest.mark.parametrize(
    "time",
    [
        "{t:%a %b %d %Y %H:%M:%S} GMT+0100 (Central European Standard Time)",
        "{t} UTC+01:00",
        "{t} +0100 CET",
        "{t:%a %b %d %H:%M:%S} +0100 2027",
        "{t:%m/%d/%Y %I:%M:%S %p} +01:00",
    ],
)
def test_utc_offset_is_preserved(inspect_hourly, time):
    assert inspect_hourly("demand", "time,count", f"{time},5").span.start == "2027-01-13T10:00:00+01:00"


@pytest.mark.parametrize(
    ("format", "header", "row"),
    [
        ("meter", "Time,Active Power [kW] L1", "{t},2"),
        ("meter", "Time,PowerkW", "{t},2"),
        ("meter", "Time,Watts of the 5 kW rack", "{t},2000"),
        ("meter", "Time,Watts of RackW", "{t},2000"),
        ("meter", "time,energy_kwh_total", "{end},{t.hour}"),
        ("meter", "time,value,unit", "{t},2,kW"),
        ("meter", "time,metric,value,unit", "{t},power,2,kW\n{t},energy_limit,1,MWh"),
        ("cap", "Limits in kW\ntime,cap", "{t},2"),
        ("cap", "time,MW", "{t},0.002"),
        ("cap", ",watts", "{t},2000"),
        ("cap", "time,power (kW),power_limit (kW)", "{t},1,2"),
        ("cap", "time,Site limit (kW),Actual (kW)", "{t},2,1"),
        ("cap", "time,power,limit_id,to", "{t},2000,7,operations"),
        ("meter", "time,watts,energy,unit", "{t},2000,{n},kWh"),
        ("cap", "start,end,limit_kw", "{t},{t:%Y-%m-%d %H}:59:00,2"),
    ],
)
def test_power_export_converts_to_watts(inspect_hourly, format, header, row):
    assert inspect_hourly(format, header, row).figures["most_w"] == pytest.approx(1000 if "total" in header else 2000)


@pytest.mark.parametrize(
    ("header", "row", "zone"),
    [
        ('"MTU (CET/CEST)","Day-ahead Price [EUR/MWh]","BZN|DE-LU"', '"{t:%d.%m.%Y %H:%M} - {end}","50.00"', "+01:00"),
        ("Datetime (UTC),Datetime (Local),Price (EUR/MWhe)", "{t},{end},50", "+00:00"),
        ("Period from,Period to,Import price (p/kWh)", "{t},{end},5", ""),
        ("time,PriceEURperMWh", "{t},50", ""),
        ("time,price (EUR/megawatt hour)", "{t},50", ""),
        ("time,price,unit", "{t},50,EUR/MWh", ""),
        ("Day-ahead prices in EUR/MWh\ntime,price", "{t},50", ""),
        ("time,price (EUR/MWh),carbon (g/kWh)", "{t},50,300", ""),
    ],
)
def test_price_export_converts_to_kwh(inspect_hourly, header, row, zone):
    inspection = inspect_hourly(None, header, row)
    assert (inspection.span.start, inspection.figures["most_per_kwh"]) == (
        f"2027-01-13T10:00:00{zone}",
        pytest.approx(0.05),
    )


@pytest.mark.parametrize(("unit", "cell"), [("mg/kWh", 50_000), ("kilograms/kWh", 0.05), ("pounds/MWh", 110.2311)])
def test_carbon_mass_converts_to_grams(inspect_hourly, unit, cell):
    inspection = inspect_hourly("carbon", f"time,carbon ({unit})", f"{{t}},{cell}")
    assert inspection.figures["most_g_per_kwh"] == pytest.approx(50)


@pytest.mark.parametrize(
    ("format", "header", "row", "message"),
    [
        ("demand", "Time\tRequests", "{t:%d.%m.%Y %H:%M}\t1.200", "decimal_mark"),
        ("demand", "time,count", "{t:%Y-%m-%d %H:%M}-{end:%H:%M},5", "is a range of times"),
        ("cap", "start,end,watts", "{t},{t:%Y-%m-%d %H}:30:00,5", "ends a cap before the next one starts"),
        ("cap", "time,A,B", "{t},1,2", "cap_column"),
        ("cap", "time,cap,unit", "{t},1,kW\n{t:%Y-%m-%d %H}:30:00,1,MW", "in kW or in MW"),
        ("price", "time,LBMP ($/MWHr),Marginal Cost Losses ($/MWHr)", "{t},50,1", "price_column"),
        ("carbon", "time,carbon (g/MJ)", "{t},50", "carbon_unit"),
        ("carbon", "time,MOER", "{t},900", "carbon_unit"),
    ],
)
def test_ambiguous_export_is_rejected(inspect_hourly, format, header, row, message):
    with pytest.raises(InputError, match=message):
        inspect_hourly(format, header, row)


def test_nonzero_cell_without_unit_is_rejected(write_file):
    assert inspect_file(write_file("time,cap\n0,5 kW\n60,0\n120,500 W\n")).figures["most_w"] == 5000
    with pytest.raises(InputError, match=r"line 3.*has no unit"):
        inspect_file(write_file("time,cap\n0,5 kW\n60,4\n"))


def test_price_without_unit_adds_note(inspect_hourly):
    assert any("states no unit" in note for note in inspect_hourly("price", "time,price", "{t},0.5").notes)


def test_cap_column_selects_column(inspect_hourly):
    inspection = inspect_hourly(None, "time,A (kW),B (kW)", "{t},1,2", cap_column="B")
    assert (inspection.format, inspection.figures["most_w"]) == ("cap", 2000)


def test_headerless_gpu_log_is_summed(inspect_hourly):
    row = "{t:%Y/%m/%d %T}.000, 100.00 W\n{t:%Y/%m/%d %T}.003, 150.00 W\n{t:%Y/%m/%d %T}.006, [Not Supported]"
    assert inspect_hourly("meter", "", row).figures["mean_w"] == pytest.approx(250)


def test_parquet_accepts_datetime_index_and_rejects_periods(tmp_path):
    pd.DataFrame({"api": 5}, HOURS).to_parquet(path := tmp_path / "file.parquet")
    assert inspect_file(path).step_s == 3600
    pd.DataFrame({"time": HOURS.to_period("h"), "count": 5}).to_parquet(path)
    with pytest.raises(InputError, match="to_timestamp"):
        inspect_file(path)


@pytest.mark.parametrize(("header", "cell"), [("runtime", "1 days 01:00:00"), ("runtime (h:mm)", "25:00")])
def test_job_runtime_accepts_duration_formats(write_file, header, cell):
    inspection = inspect_file(write_file(f"job,submit,{header},nodes\n1,0,{cell},1\n"))
    assert inspection.figures["median_runtime_s"] == 90_000


def test_process_end_is_derived_from_elapsed(write_file):
    inspection = inspect_file(
        write_file("JobID|JobName|Start|Elapsed\n1|a|2027-01-13T10:00:00|1-01:00:00\n"), "processes"
    )
    assert inspection.span.end == "2027-01-14T11:00:00"


def test_parents_accept_json_list(write_file):
    tasks = '{"task": 1, "runtime": 1, "parents": []}\n{"task": 2, "runtime": 1, "parents": [1]}\n'
    assert inspect_file(write_file(tasks, "tasks.jsonl")).figures["edges"] == 1


def test_topology_accepts_decimal_mark(write_file):
    path = write_file("from;from_type;to;to_type;gbps\na;server;b;edge;2.500\n")
    with pytest.raises(InputError, match="decimal_mark"):
        inspect_file(path)
    graph, _ = read_topology(path, ["server", "edge"], NumberFormat(decimal_mark="point"))
    assert graph.edges["a", "b"]["gbps"] == 2.5


def load_inputs(module, settings):
    return module.load_inputs(settings, module.read_traces(settings))


def test_catalogue_notes_propagate_to_workloads(write_file):
    catalogue = write_file("program,watts\na,5\na,5\n", "catalogue.csv")
    tasks = write_file("task,runtime,parents\na,1,\n", "tasks.csv")
    workflows = load_inputs(workflows_inputs, WorkflowSettings(workflow=tasks, catalogue=catalogue))
    batch = load_inputs(batch_inputs, BatchSettings(jobs=write_file(JOBS), nodes=1, catalogue=catalogue))
    for notes in (workflows.notes, batch.log.notes):
        assert "catalogue.csv: rows that repeat another were left out: 1." in notes


def test_batch_sweep_error_names_sweep_format(write_file):
    settings = BatchSettings(jobs=write_file(JOBS), nodes=1, sweep=write_file("x,power,runtime\n1,1,1\n", "sweep.csv"))
    with pytest.raises(InputError, match=r"Setting: \S*cap_column"):
        load_inputs(batch_inputs, settings)


@pytest.mark.parametrize(
    ("text", "setting"),
    [
        ("x,power,runtime\n1,1,1\n", "cap_column"),
        ("cap,x,runtime\n1,1,1\n", "power_column"),
        ("cap,power,runtime\n1,900,1\n", "runtime_unit"),
        ("cap;power;runtime\n1,200;1;1\n", "decimal_mark"),
    ],
)
def test_sweep_error_has_setting_field_and_no_option_text(write_file, text, setting):
    path = write_file(text)
    with pytest.raises(InputError) as raised:
        read_sweep(path)
    assert (raised.value.file, raised.value.setting) == (path, setting)
    assert "--" not in raised.value.problem and path.name not in raised.value.problem
