import pandas as pd
import pytest

from flows.ingest.formats.sweep import SweepFormat, read_sweep

FPGA = "application,cap (mW),power (mW),runtime_s\nfir,300,280,300\nfir,400,380,200\nfir,500,480,150\nfir,600,580,120\n"
RAPL = (
    "Suite,Test,PowerLimit,Package,Time\n" + "a,b,15,150,10000\na,b,15,130,10000\na,b,15,-9e4,10000\na,b,-1,160,8000\n"
)


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "sweep.csv"


def test_milliwatt_caps_are_converted(joulery, sweep):
    sweep.write_text(FPGA)
    result = joulery("caps", sweep, "--at", "450mW,0.6,0.7", "--out", "out")
    assert "0.7 W is outside the measured caps" in result.out
    curves = pd.read_csv("out/curves.csv")
    assert list(curves) == ["application", "cap_w", "power_w", "runtime_s"]
    assert curves.iloc[:, 1:].to_numpy().ravel() == pytest.approx([0.45, 0.43, 60_000 / 350, 0.6, 0.58, 120])
    assert pd.read_csv("out/best.csv")["cap_w"].tolist() == [0.6] * 3


def test_single_cap_runs_with_warning(joulery, sweep):
    sweep.write_text("application,cap_w,power_w,runtime_s\n<b>,100,90,5\n")
    assert "too few to test" in joulery("caps", sweep, "--out", "out").out
    assert pd.read_csv("out/curves.csv").to_numpy().tolist() == [["<b>", 100, 90, 5]]


def test_energy_column_with_repeats_wraparound_and_uncapped_rows(sweep):
    sweep.write_text(RAPL)
    (parsed,), warnings, _ = read_sweep(sweep, SweepFormat(energy_column="Package", runtime_unit="ms"))
    assert parsed.application == "a/b"
    assert [item.tolist() for item in (parsed.cap_w, parsed.power_w, parsed.runtime_s)] == [[15, 22], [14, 20], [10, 8]]
    assert "left out 1 row" in warnings[0]
    assert "line 4" in warnings[0]


def test_names_differing_in_case_warn(sweep):
    sweep.write_text(FPGA.replace("fir,500", "FIR,500"))
    assert "'fir' and 'FIR' are fitted apart" in read_sweep(sweep).warnings[0]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (RAPL, [], "--power-column"),
        (RAPL, ["--energy-column", "Package"], "a unit seems wrong"),
        (FPGA.replace("380", "lots"), [], "line 3, column 'power (mW)'"),
        (FPGA.replace("fir,500", ",500"), [], "line 4, column 'application'"),
        (FPGA + "Total,1800,1720,770", [], "line 6, column 'application': 'Total' is a total"),
        (FPGA, ["--at", "175"], "Set --at to caps from 0.3 to 0.6 W"),
        (FPGA, ["--at", "low"], "not a list of caps"),
        (FPGA, ["--max-slowdown", "10"], "--max-slowdown is 10"),
    ],
)
def test_invalid_input_exits_with_message(joulery, sweep, text, options, message):
    sweep.write_text(text)
    result = joulery("caps", sweep, *options)
    assert result.status == 2
    assert message in result.err


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("app,gpu,cap,power,runtime\na,v100,100,90,9\na,a100,125,120,4\n", "differ in 'gpu'"),
        (FPGA.replace("380", "3800"), "over 2 times the cap in 1 row, first at line 3"),
    ],
)
def test_suspect_rows_warn(sweep, text, warning):
    sweep.write_text(text)
    assert warning in read_sweep(sweep).warnings[0]


def test_metadata_columns_do_not_name_applications(sweep):
    sweep.write_text("run,notes,cap,power,runtime\nrun a,ok,100,90,9\nrun b,again,150,120,6\nrun c,ok,200,150,5\n")
    assert [item.application for item in read_sweep(sweep).sweeps] == ["sweep"]


def test_saving_without_binding_cap_warns(joulery, sweep):
    sweep.write_text("cap_w,power_w,runtime_s\n150,38,5\n250,43,5\n")
    assert "never drew 70%" in joulery("caps", sweep, "--out", "out").out


@pytest.mark.parametrize(("text", "at"), [(FPGA, ()), (FPGA, "450mW,0.7"), ("cap_w,power_w,runtime_s\n150,38,5\n", ())])
def test_traces_and_result_survive_serialization(assert_round_trip, sweep, text, at):
    sweep.write_text(text)
    assert_round_trip("caps", sweep=sweep, at=at)
