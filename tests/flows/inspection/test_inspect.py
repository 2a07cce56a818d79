import json
import subprocess
import sys

import pytest

from flows import InputError, inspect_file
from flows.inspection import Column

TRACE = """Front page
Time;Requests (thousands);Errors
13.01.2027 10:01;1,5;0
13.01.2027 10:00;2;0
13.01.2027 10:00;2;0
13.01.2027 10:02;1;0
13.01.2027 10:05;3;1
13.01.2027 10:06;3;1
"""
SWF_JOB = "{} {} 0 {} 4 -1 -1 4 100 -1 1 1 1 1 1 1 -1 -1\n"
DAX = '<adag><job id="a" runtime="3"/><job id="b" runtime="4"/><child ref="b"><parent ref="a"/></child></adag>'
WFFORMAT = {"schemaVersion": "1.4", "workflow": {"tasks": [{"name": "a", "runtimeInSeconds": 3, "parents": []}]}}
SAMPLES = [
    ("demand", "a.csv", "time,count\n0,1\n60,2\n", {"total": 3}),
    ("cap", "a.csv", "time,watts\n0,900\n3600,400\n", {"least_w": 400, "longest_hold_s": 3600}),
    ("price", "a.csv", "time,Price (EUR/MWh)\n0,80\n", {"most_per_kwh": 0.08}),
    ("carbon", "a.csv", "time,carbon\n0,300\n", {"most_g_per_kwh": 300}),
    ("sweep", "a.csv", "application,cap_w,power_w,runtime_s\ncg,100,90,9\ncg,200,150,7\n", {"applications": ["cg"]}),
    ("meter", "a.csv", "time,energy (Wh)\n0,5\n10,6\n20,8\n", {"energy_j": 10_800, "most_w": 720}),
    ("meter", "meter.csv", "time,watts\n0,100\n1,300\n", {"mean_w": 200}),
    ("processes", "a.csv", "process,program,start,end\n1,gcc,0,5\n2,gcc,1,\n", {"processes": 2, "programs": ["gcc"]}),
    ("cpu", "a.csv", "time,process,cpu_seconds\n0,1,0.5\n1,1,0.25\n", {"cpu_time_s": 0.75}),
    ("gpu", "a.csv", "time,process,gpu_seconds\n0,1,0.5\n1,1,0.125\n", {"gpu_time_s": 0.625}),
    ("pue", "a.csv", "time,pue\n0,1.2\n3600,1.4\n", {"most_pue": 1.4}),
    ("catalogue", "a.csv", "program,watts\ngcc,12\n", {"most_w": 12}),
    ("jobs", "a.log", SWF_JOB.format(1, 0, 50) + SWF_JOB.format(2, 9, 0), {"jobs": 1, "most_nodes_of_a_job": 4}),
    ("jobs", "a.txt", "JobID|Submit|Elapsed|NNodes\n1|2027-01-13T10:00:00|01:00:00|2\n", {"median_runtime_s": 3600}),
    ("workflow", "a.xml", DAX, {"tasks": 2, "edges": 1, "total_runtime_s": 7}),
    ("workflow", "a.json", json.dumps(WFFORMAT), {"tasks": 1}),
    ("workflow", "a.csv", "task,runtime_s,parents\na,1,\nb,2,a\n", {"edges": 1}),
    ("topology", "a.csv", "from,from_type,to,to_type\na,gpu,z,edge\nb,gpu,z,edge\n", {"devices": ["2 gpu", "1 edge"]}),
]


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "trace.csv").write_text(TRACE)
    return tmp_path / "trace.csv"


@pytest.mark.parametrize(("format", "name", "text", "figures"), SAMPLES)
def test_format_is_detected_and_summarized(tmp_path, joulery, format, name, text, figures):
    (tmp_path / name).write_text(text)
    inspection = json.loads(joulery("inspect", tmp_path / name, "--json").out)
    assert (inspection["format"], {key: inspection["figures"][key] for key in figures}) == (format, figures)
    assert inspection["layout"] in joulery("inspect", tmp_path / name, "--format", format).out


def test_demand_inspection_matches_parsed_data(trace):
    inspection = inspect_file(trace)
    assert inspection.columns == [
        Column("Time", "time", "dates"),
        Column("Requests (thousands)", "counts", "numbers times 1,000"),
        Column("Errors"),
    ]
    assert (inspection.rows, inspection.left_out, inspection.step_s) == (6, {"it repeats another row": 1}, 60)
    assert (inspection.span.start, inspection.span.end) == ("2027-01-13T10:00:00", "2027-01-13T10:07:00")
    assert (inspection.gaps.count, inspection.gaps.total_s, inspection.gaps.longest.start) == (
        1,
        120,
        "2027-01-13T10:03:00",
    )
    assert inspection.figures["total"] == 10_500


def test_options_are_passed_to_reader(trace, joulery):
    result = joulery("inspect", trace, "--value-column", "Errors", "--time-zone", "Asia/Tokyo")
    assert "2027-01-13 10:00:00+09:00 to" in result.out
    assert "Not used: Requests (thousands)" in result.out


def test_errors_include_hint(trace, joulery):
    for options, message in [
        ({"format": "meters"}, "Did you mean 'meter'"),
        ({"format": "cap"}, "no column 'watts'"),
        ({"format": "demand", "max_gap": "1s"}, "^max_gap does not apply"),
        ({"step": "1s"}, "one row every 1 min.*format was detected as 'demand'"),
    ]:
        with pytest.raises(InputError, match=message):
            inspect_file(trace, **options)
    assert joulery("inspect", trace.with_name("absent.csv")).status == 2


def test_control_characters_are_escaped(tmp_path, joulery):
    (tmp_path / "a.csv").write_text("program,watts\n\x1b]0;title\x07,12\n")
    assert "?]0;title?" in joulery("inspect", tmp_path / "a.csv").out


def test_inspection_imports_no_unused_library(trace):
    script = f"""
import sys, flows.cli
assert not {{"numpy", "pandas", "pyarrow"}} & sys.modules.keys()
flows.inspect_file({str(trace)!r})
assert not {{"prefect", "torch", "pyomo", "networkx"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
