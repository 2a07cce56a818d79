"""Tests that a meter's log gives the right energy, or an error whose `fix` leads to it."""

import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx

from flows.errors import InputError
from flows.ingest.formats.meter import MeterLog, read_meter, read_power_intervals
from flows.input_file import FileOptions, attach_options
from flows.inspection import inspect_file

KWH_J = 3.6e6


@pytest.fixture
def write_log(tmp_path):
    def write_rows(header, rows):
        (path := tmp_path / "meter.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows), ""]))
        return path

    return write_rows


def get_case_path(shared, name):
    (path,) = (shared / "cases/files" / name).iterdir()
    return path


def inspect_meter(path, **options):
    return inspect_file(path, "meter", **options)


def get_fix(path, message, **options):
    with pytest.raises(InputError, match=message) as error:
        inspect_meter(path, **options)
    return error.value.fix


def read_intervals(path, time_zone=None, **options):
    return read_power_intervals(MeterLog(meter=attach_options(path, FileOptions(**options)), time_zone=time_zone))[0]


@pytest.mark.parametrize(
    ("name", "figure", "expected", "gap_count"),
    [
        ("dcgm-energy-unit", "mean_w", 200, 0),
        ("nvidia-serial", "mean_w", 406, 0),
        ("mig-slices", "mean_w", 60.2, 0),
        ("rapl-domains", "mean_w", 100, 0),
        ("rapl-wrap", "mean_w", 280, 0),
        ("counter-dips-to-zero", "energy_j", 10 * KWH_J, 1),
        ("counter-reset-as-wrap", "energy_j", 114_000, 1),
        ("meter-error-code-as-energy", "energy_j", 3.5 * KWH_J, 1),
        ("clock-steps-back", "energy_j", 9000, 0),
        ("interval-energy-export", "energy_j", 0.3 * KWH_J, 0),
        ("meter-negative", "least_w", -300, 0),
        ("meter-hour-24", "energy_j", 50 * KWH_J, 0),
        ("space-aligned-meter-log", "energy_j", 300 * 12, 0),
    ],
)
def test_case_gives_expected_value(shared, name, figure, expected, gap_count):
    inspection = inspect_meter(get_case_path(shared, name))
    assert (inspection.figures[figure], inspection.gaps.count) == (approx(expected), gap_count)


@pytest.mark.parametrize(
    ("name", "message", "figure", "expected"),
    [
        ("meters-in-blocks-not-added", "no unit.*'Series'", "mean_w", 1800),
        ("meter-three-phases", "'L1", "mean_w", 800),
        ("meter-interval-energy-rising", "cumulative counter", "energy_j", 155 * KWH_J),
    ],
)
def test_ambiguous_case_is_resolved_by_fix(shared, name, message, figure, expected):
    path = get_case_path(shared, name)
    assert inspect_meter(path, **get_fix(path, message)).figures[figure] == approx(expected)


@pytest.mark.parametrize("name", ["meter-interval-ending", "meter-interval-end"])
def test_interval_end_is_not_its_start(shared, name):
    intervals = read_intervals(get_case_path(shared, name))
    assert np.column_stack(intervals)[1].tolist() == [
        *(pd.Timestamp(f"2027-01-04 {time}Z").timestamp() for time in ("00:30", "01:00")),
        100_000,
    ]


def test_missing_reading_word_drops_row(shared):
    inspection = inspect_meter(get_case_path(shared, "missing-reading-word"))
    assert (inspection.figures["mean_w"], inspection.left_out) == (approx(200, abs=1), {"it has no reading": 1})


def test_negative_power_is_rejected_for_attribution(shared):
    with pytest.raises(InputError, match=r"line 22.*below zero"):
        read_meter(MeterLog(meter=get_case_path(shared, "meter-negative")))


def test_public_logs_match_manifest(shared):
    figures = inspect_meter(shared / "data/meter/surf_2022_power.csv.gz").figures
    assert (figures["mean_w"], figures["most_w"]) == (approx(21_694, abs=1), 28_300)
    pdu = shared / "data/meter/google_power2019_cella_pdu6.csv.gz"
    figures = inspect_meter(pdu, time_unit="us", **get_fix(pdu, "fraction of a capacity", time_unit="us")).figures
    assert figures["most_w"] == approx(500_000 * pd.read_csv(pdu)["measured_power_util"].max())


@pytest.mark.parametrize(
    ("header", "make_rows", "message", "expected_w"),
    [
        ("time,power", lambda t: [(t, 300)], "no unit", 300),
        ("time,energy", lambda t: [(t, t / 3600)], "no unit", 1000),
        ("time,rail,watts", lambda t: [(t, "x", 100), (t, "y", 200)], "'rail'", 300),
        ("time,rail,watts", lambda t: [(t, "x", 100), (t, "y", 100)], "'rail'", 200),
        ("time,rail,watts", lambda t: [(t, "x", 100), *[(t + 0.5, "y", 200)] * (t % 3 == 0)], "'rail'", 300),
        ("time,channel,watts", lambda t: [(t, 1, 100), (t + 0.5, 2, 200)], "'channel'", 300),
        ("time,slot,watts", lambda t: [(t, 1, 100), (t, 2, 200)], "'slot'", 300),
        ("time,host,rail,watts", lambda t: [(t, h, r, 50) for h in "ab" for r in "xy"], "'rail'", 200),
        ("time,phase,watts", lambda t: [(t, "L1", 100), (t, "L2", 200), (t, "Total", 300)], "'Total'", 300),
        ("time,L1 (W),L2 (W),Total (W)", lambda t: [(t, 100, 200, 300)], "any of", 300),
        ("time,Energy Wh (A),Energy Wh (B)", lambda t: [(t, t, 2 * t)], "any of", 10_800),
        ("time,metric,value", lambda t: [(t, "psu1_watts", 100), (t, "psu2_watts", 200)], "any of", 300),
        ("time,energy_j", lambda t: [(t, 300)], "cumulative counter", 300),
    ],
)
def test_ambiguous_log_is_resolved_by_fix(write_log, header, make_rows, message, expected_w):
    path = write_log(header, [row for time in range(30) for row in make_rows(time)])
    assert inspect_meter(path, **get_fix(path, message)).figures["mean_w"] == approx(expected_w)


@pytest.mark.parametrize(
    ("header", "make_rows", "options", "expected_w"),
    [
        ("time,phase,watts", lambda t: [(t, "L1", 100), (t, "L2", 200)], {}, 300),
        ("time,phase,watts", lambda t: [(t, ["idle", "load"][t // 4 % 2], 100)], {}, 100),
        ("time,L1 (W),L2 (kW)", lambda t: [(t, 100, 0.2)], {"columns": {"power": "L1+L2"}}, 300),
        ("time,power (mw)", lambda t: [(t, 2000)], {"unit": "mW"}, 2),
        ("time,zone,watts", lambda t: [(t, "package-0", 90), (t, "core", 70), (t, "dram", 10)], {}, 100),
        ("time,device,watts", lambda t: [(t, "psys", 120), (t, "package-0", 90)], {}, 120),
        ("time,gpu,GPU_I_ID,watts", lambda t: [(t, g, i, 50 + i) for g in (0, 1) for i in (1, 3)], {}, 104),
        ("time,rail,watts", lambda t: [(t, "ac", 100), (t, "dc", 90)], {"where": {"rail": "dc"}}, 90),
    ],
)
def test_series_are_added_or_selected(write_log, header, make_rows, options, expected_w):
    path = write_log(header, [row for time in range(30) for row in make_rows(time)])
    assert inspect_meter(path, **options).figures["mean_w"] == approx(expected_w)


@pytest.mark.parametrize(
    ("header", "values", "expected_s"),
    [
        ("energy_j", [5000, 5010, 0, 0, 0, 5050, 5060, 5070], 3),
        ("energy_j", [5000, 5010, 5020, 0, 10, 5050, 5060, 5070], 5),
        ("energy_j", [0, 5000, 5010, 5020], 2),
        ("energy_j", [5000, 5010, 70_000, 5030, 5040], 2),
        ("energy_j", [100, 110, 120, 65_535, 65_535, 150, 160], 3),
        ("energy_j", [100, 110, 120, 130, 2**32 - 1], 3),
        ("watts", [10, 10, 65_535, 10, -9999, 10], 4),
    ],
)
def test_invalid_reading_is_reported_gap(write_log, header, values, expected_s):
    inspection = inspect_meter(write_log(f"time,{header}", enumerate(values)))
    assert (inspection.figures["energy_j"], inspection.figures["most_w"]) == approx((10 * expected_s, 10))
    assert any("gap" in note for note in inspection.notes)


def test_power_burst_is_not_error_code(write_log):
    assert inspect_meter(write_log("time,watts", enumerate([1, 1, 2000, 1]))).figures["energy_j"] == 2003


def test_missing_interval_is_gap(write_log):
    path = write_log("time,Consumption (Wh)", zip([0, 60, 120, 240, 300, 360], [5, 6, 5, 6, 5, 4], strict=True))
    inspection = inspect_meter(path)
    assert (inspection.figures["energy_j"], inspection.gaps.count) == (approx(31 * 3600), 1)


def test_overlapping_exports_are_not_clock_step(write_log):
    path = write_log("time,watts", [(time, time) for time in [*range(30), *range(25, 60)]])
    assert inspect_meter(path).figures["energy_j"] == sum(range(60))


def test_unlabelled_blocks_are_rejected(write_log):
    path = write_log("time,watts", [(time + offset, 100) for offset in (0, 0.3) for time in range(30)])
    with pytest.raises(InputError, match=r"line 32.*two devices"):
        inspect_meter(path)


@pytest.mark.parametrize("host_column", ["host_id", "host_name"])
def test_opendc_hosts_are_added(tmp_path, host_column):
    identifiers = [uuid.UUID(int=2**127 + index) for index in range(3)] * 10
    hosts = [host.bytes if host_column == "host_id" else str(host) for host in identifiers]
    times_ms = np.repeat(np.arange(1, 11) * 30_000, 3)
    columns = {"timestamp": times_ms, "timestamp_absolute": times_ms + 1_800_000_000_000, host_column: hosts}
    columns |= {"power_draw": [100.0, 200.0, 300.0] * 10, "energy_usage": [3e3, 6e3, 9e3] * 10}
    pq.write_table(pa.table(columns), path := tmp_path / "host.parquet")
    inspection = inspect_meter(path)
    assert (inspection.figures["mean_w"], inspection.step_s) == (600, 30)


def read_with_fix(path, time_zone, options):
    """Read with `options`, and add the role that one further error asks for."""
    try:
        return read_intervals(path, time_zone, **options)
    except InputError as error:
        return read_intervals(path, time_zone, **options | {"columns": options["columns"] | error.fix["columns"]})


@pytest.mark.parametrize("seed", range(80))
def test_random_layout_gives_same_energy(tmp_path, seed):
    rng = np.random.default_rng(seed)
    step_s, device_count = int(rng.choice([10, 900])), int(rng.integers(1, 4))
    watts = rng.uniform(100, 300, (device_count, 24))
    edges = pd.date_range("2027-01-13 10:00Z", periods=25, freq=f"{step_s}s")
    kind = rng.choice(["power", "counter", "interval_energy"])
    factors = {"W": 1, "kW": 1e3, "mW": 1e-3} if kind == "power" else {"J": 1, "kWh": KWH_J, "uJ": 1e-6}
    unit, zone = str(rng.choice(list(factors))), str(rng.choice(["UTC", "Asia/Kolkata", "America/Chicago"]))
    if kind == "counter":
        time_header, times = "time", edges
        values = np.c_[np.zeros(device_count), watts * step_s].cumsum(axis=1) + rng.choice([0, 1e9])
    else:
        time_header = rng.choice(["time", "Interval Start", "Interval Ending"])
        times = edges[1:] if time_header == "Interval Ending" else edges[:-1]
        values = watts if kind == "power" else watts * step_s
    values, times = values / factors[unit], times.tz_convert(zone).strftime("%F %T")
    has_header_unit = rng.random() < 0.7
    header = ("power" if kind == "power" else "energy") + (f" ({unit})" if has_header_unit else "")
    if rng.random() < 0.3:
        frame = pd.DataFrame({time_header: times} | {f"L{index} {header}": row for index, row in enumerate(values)})
    else:
        label = rng.choice(["host", "Series"])
        frame = pd.concat(
            pd.DataFrame({time_header: times, label: f"m{index}", header: row}) for index, row in enumerate(values)
        )
    frame = [frame, frame.sort_values(time_header), frame[::-1]][rng.integers(3)]
    frame.to_csv(path := tmp_path / "meter.csv", index=False, sep=str(rng.choice([",", "\t"])))
    options = {} if has_header_unit else {"unit": unit}
    try:
        intervals = read_intervals(path, zone, **options)
    except InputError as error:
        intervals = read_with_fix(path, zone, options | error.fix)
    assert intervals.start_s.tolist() == [edge.timestamp() for edge in edges[:-1]]
    assert intervals.watts * intervals.seconds == approx(watts.sum(axis=0) * step_s)
