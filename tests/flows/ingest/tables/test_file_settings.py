"""Per-file settings, and the units, zones and intervals of schedules."""

import csv
import gzip
import json
import re
import shlex
import tomllib

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from flows.errors import InputError
from flows.ingest.formats.cap import read_cap_schedule
from flows.ingest.formats.tariff import TariffFormat, read_carbon, read_price
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.times import TimeFormat
from flows.input_file import FileOptions, attach_options
from flows.inspection import inspect_file
from flows.settings import parse_settings
from flows.site.config import PowerSettings

START_S = 1799834400  # date -u -d '2027-01-13 10:00' +%s
ZONES_CSV = ("Day,From,zone,spot", *(f"2027-01-13,{hour}:00,{row}" for hour in (10, 11) for row in ("DE,80", "FR,60")))


@pytest.fixture
def write_file(tmp_path):
    def write_lines(*lines, name="file.csv", **options):
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return attach_options(tmp_path / name, FileOptions(**options))

    return write_lines


def read_with_fixes(reader, path, *arguments):
    """Return the reader's result after applying the `fix` of each error, and the applied settings."""
    settings = {}
    for _ in range(4):
        try:
            return reader(attach_options(path, FileOptions(**settings)), *arguments), settings
        except InputError as error:
            if not error.fix:
                raise
            for key, value in error.fix.items():
                settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    pytest.fail(f"The settings {settings} did not resolve the errors")


def test_command_line_advice_resolves_errors(write_file, joulery):
    arguments = ["inspect", write_file(*ZONES_CSV), "--format", "price", "--json"]
    for expected_advice in ("--unit EUR/MWh", "--where zone=DE"):
        result = joulery(*arguments)
        assert (result.status, re.findall("Use `(.*?)`", " ".join(result.err.split()))) == (2, [expected_advice])
        arguments += shlex.split(expected_advice)
    result = joulery(*arguments, "--column", "time=Day+From")
    assert (result.status, json.loads(result.out)["figures"]["most_per_kwh"]) == (0, approx(0.08))


def test_site_file_table_configures_reader(write_file):
    text = f"""price = {{ path = '{write_file(*ZONES_CSV)}', columns = {{ time = "Day+From", price = "spot" }}, """
    text += """where = { zone = "FR" }, unit = "EUR/MWh", time_zone = "Europe/Paris" }"""
    settings = parse_settings(PowerSettings, tomllib.loads(text))
    prices = read_price(settings.price, settings)
    assert (prices.times_s.tolist(), prices.values.tolist()) == ([START_S - 3600, START_S], approx([0.06, 0.06]))


def test_unknown_role_is_rejected(write_file):
    with pytest.raises(InputError, match=r"no role 'wats'. Did you mean 'watts'"):
        read_cap_schedule(write_file("time,watts,other", "0,1,2", columns={"wats": "other"}))


@pytest.mark.parametrize("options", [{"unit": "W"}, {"where": {"a": "b"}}, {"columns": {"task": "id"}}])
def test_option_on_non_table_is_rejected(write_file, options):
    path = write_file('<adag><job id="a" name="a" runtime="5"/></adag>', name="workflow.dax")
    with pytest.raises(InputError, match=f"'{next(iter(options))}' does not apply"):
        inspect_file(path, **options)


@pytest.mark.parametrize(
    ("reader", "header", "unit"), [(read_cap_schedule, "cap (kW)", "W"), (read_price, "price (ct/kWh)", "EUR/MWh")]
)
def test_unit_that_contradicts_header_is_rejected(write_file, reader, header, unit):
    with pytest.raises(InputError, match="Remove the unit"):
        reader(write_file(f"time,{header}", "0,5", unit=unit))


def test_cap_takes_role_and_unit(write_file):
    path = write_file("time,A,B", "0,1,2", columns={"watts": "B"}, unit="kW")
    assert read_cap_schedule(path).values.tolist() == [2000]


@pytest.mark.parametrize(
    ("reader", "header", "cell", "expected_value", "expected_keys"),
    [
        (read_price, "price", 0.25, 0.25, []),
        (read_price, "Import price", 0.25, 0.25, []),
        (read_price, "price", 80, 0.08, ["unit"]),
        (read_price, "Spot price (EUR)", 8, 0.008, ["unit"]),
        (read_carbon, "carbon", 300, 300, []),
        (read_carbon, "carbon", 0.3, 300, ["unit"]),
        (read_carbon, "co2_moer", 1000, 453.59237, ["unit"]),
    ],
)
def test_missing_unit_is_required_when_in_doubt(write_file, reader, header, cell, expected_value, expected_keys):
    schedule, settings = read_with_fixes(reader, write_file(f"time,{header}", f"0,{cell}"))
    assert (schedule.values.tolist(), list(settings)) == (approx([expected_value]), expected_keys)


def test_tariff_step_of_one_requires_time_unit(write_file):
    path = write_file("time,price", "0,0.1", "1,0.2", "2,0.3")
    with pytest.raises(InputError, match="time_unit"):
        read_price(path)
    assert read_price(path, TariffFormat(time_unit="h")).times_s.tolist() == [0, 3600, 7200]


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("time (CET/CEST)", "2027-01-13 11:00"),
        ("time (UTC+05:30)", "2027-01-13 15:30"),
        ("time [America/New_York]", "2027-01-13 05:00"),
        ("time (UTC)", "2027-01-13 11:00 CET"),
        ("time (UTC+14)", "2027-01-13 24:00"),
        ("time", "2027-01-13T24:00:00+14:00"),
    ],
)
def test_zone_in_file_overrides_setting(write_file, header, cell):
    table = read_table(write_file(f"{header},watts", f"{cell},1"), ["time", "watts"])
    assert table.read_times(header, TimeFormat(time_zone="Asia/Tokyo")).seconds.tolist() == [START_S]


def test_ambiguous_header_zone_conflicts_with_setting(write_file):
    path = write_file("time (EST),price", "2027-01-13 05:00,0.1")
    prices, settings = read_with_fixes(read_price, path, TariffFormat(time_zone="UTC"))
    assert (prices.times_s.tolist(), settings) == ([START_S], {"time_zone": "America/New_York"})


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_repeated_hour_is_resolved_for_several_series(write_file, is_interleaved):
    times = pd.date_range("2026-10-24 22:00Z", periods=6, freq="h")
    times = times.repeat(3) if is_interleaved else times.append([times, times])
    table = read_table(write_file("time", *times.tz_convert("Europe/Berlin").strftime("%F %R")), ["time"])
    seconds = table.read_times("time", TimeFormat(time_zone="Europe/Berlin")).seconds
    assert seconds.tolist() == [time.timestamp() for time in times]


def test_day_ending_at_hour_24_requires_role(write_file):
    path = write_file("Date,Time,price", *(f"2027-01-13,{hour:02}:00,{hour / 100}" for hour in range(1, 25)))
    prices, settings = read_with_fixes(read_price, path)
    assert (prices.times_s[10], prices.values[10], settings) == (START_S, 0.11, {"columns": {"end": "Date+Time"}})


@pytest.mark.parametrize(
    ("header", "row"),
    [("time", "2027-01-13 {} - {}"), ("time", "2027-01-13 {}-{}"), ("date,start,end", "2027-01-13,{},{}")],
)
def test_cap_windows_must_be_contiguous(write_file, header, row):
    last_row = row.format("23:00", "00:00") + ",2"
    cap = read_cap_schedule(write_file(f"{header},watts", row.format("10:00", "23:00") + ",1", last_row))
    assert cap.times_s.tolist() == [START_S, START_S + 13 * 3600]
    with pytest.raises(InputError, match=r"line 2.*ends a cap before the next one starts"):
        read_cap_schedule(write_file(f"{header},watts", row.format("10:00", "20:00") + ",1", last_row))


def test_only_trailing_prices_may_be_missing(write_file):
    assert read_price(write_file("time,price", "0,0.1", "3600,0.2", "7200,n/e")).values.tolist() == [0.1, 0.2]
    with pytest.raises(InputError, match=r"line 3.*'n/e' is not a number"):
        read_price(write_file("time,price", "0,0.1", "3600,n/e", "7200,0.2"))


def test_aligned_table_skips_repeated_headers(write_file):
    page = ["# gpu    pwr  gtemp", "# Idx     mW      C", "    0   5000     40 ", "    1      -     41 "]
    table = read_table(write_file(*page, *page))
    np.testing.assert_equal(table.read_numbers("pwr", "W", allow_missing=True), [5, np.nan, 5, np.nan])
    assert table.format_row_location(2) == "line 7"


@pytest.mark.parametrize("seed", range(60))
def test_random_price_layout_round_trips(write_file, seed):
    rng = np.random.default_rng(seed)
    step = pd.Timedelta(minutes=int(rng.choice([15, 60])))
    first = str(rng.choice(["2026-10-24 20:00Z", "2027-03-27 20:00Z", "2027-01-13 20:00Z"]))
    starts, prices = pd.date_range(first, periods=40, freq=step), rng.integers(30, 300, 40) / 1000
    zone, label = [("UTC", "UTC"), ("Europe/Berlin", "CET/CEST"), ("Etc/GMT-3", "UTC+3")][rng.integers(3)]
    pattern = str(rng.choice(["%F %R", "%d.%m.%Y %T"]))
    start_text, end_text = (times.tz_convert(zone).strftime(pattern) for times in (starts, starts + step))
    header, cells = [
        (f"Time ({label})", start_text),
        (f"Interval Ending ({label})", end_text),
        (f"MTU ({label})", start_text + " - " + end_text),
        (f"Date;Start ({label})", start_text.str.replace(" ", ";")),
        (f"Delivery End ({label});Delivery Begin ({label})", end_text + ";" + start_text),
    ][seed % 5]
    unit, factor = [(" (EUR/MWh)", 1000), (" [ct/kWh]", 100), ("", 1), ("", 1000)][rng.integers(4)]
    areas = ["A", "B"][: rng.integers(1, 3)]
    rows = [
        f"{cell};{area};{(price + index) * factor:.4f}"
        for cell, price in list(zip(cells, prices, strict=True))[:: rng.choice([1, -1])]
        for index, area in enumerate(areas)
    ]
    separator = str(rng.choice([";", ",", "\t"]))
    lines = [line.replace(";", separator) for line in [f"{header};Area;Price{unit}", *rows]]
    schedule, _ = read_with_fixes(read_price, write_file(*lines))
    assert schedule.times_s.tolist() == [time.timestamp() for time in starts]
    assert schedule.values == approx(prices)


@pytest.mark.parametrize(
    ("case", "options", "start", "row_count", "value_range", "expected_keys"),
    [
        ("nordpool", {}, "2027-01-12 23:00Z", 4, (0.08025, 0.08325), []),
        ("price-per-mwh-without-unit", {"price_column": "SpotPriceEUR"}, "2027-01-14 05:00Z", 6, (0.0805, 0.0855), []),
        ("watttime", {}, "2027-01-01 00:00Z", 6, (453.59237, 453.59237), ["unit"]),
        ("entsoe-plain", {"time_zone": "UTC"}, "2027-01-12 23:00Z", 8, (0.07, 0.077), []),
        ("entsoe-clock-change", {}, "2026-10-24 22:00Z", 5, (0.08, 0.084), []),
        ("entsoe-sequences", {}, "2027-01-12 23:00Z", 4, (0.071, 0.074), ["where"]),
        ("price-two-products", {}, "2027-01-04 00:00Z", 2, (0.08, 0.08), ["where"]),
        ("caiso", {}, "2027-01-13 08:00Z", 4, (0.0405, 0.0435), ["where"]),
        ("time-column", {}, "2027-01-14 10:00Z", 6, (0.0805, 0.0855), []),
        ("date-and-start-columns", {}, "2027-01-14 00:00Z", 6, (150.5, 155.5), ["unit"]),
    ],
)
def test_shared_tariff_case(shared, case, options, start, row_count, value_range, expected_keys):
    (path,) = (shared / "cases/files" / case).iterdir()
    reader, format_name = (read_carbon, "carbon") if value_range[0] > 1 else (read_price, "price")
    schedule, settings = read_with_fixes(reader, path, TariffFormat(**options))
    assert (schedule.times_s[0], len(schedule.times_s)) == (pd.Timestamp(start).timestamp(), row_count)
    assert len(set(np.diff(schedule.times_s))) == 1
    assert ((schedule.values.min(), schedule.values.max()), list(settings)) == (approx(value_range), expected_keys)
    assert inspect_file(path, **options, **settings).format == format_name


@pytest.mark.parametrize(
    ("case", "time_column", "value_column", "span_s", "missing_count"),
    [
        ("meter-hour-24", "time", "power_kw", 4 * 3600, 0),
        ("space-aligned-meter-log", "Time", "pwr", 11, 0),
        ("missing-reading-word", "last_changed", "state", 110, 1),
    ],
)
def test_shared_meter_table(shared, case, time_column, value_column, span_s, missing_count):
    (path,) = (shared / "cases/files" / case).iterdir()
    table = read_table(path)
    seconds, watts = table.read_times(time_column).seconds, table.read_numbers(value_column, "W", allow_missing=True)
    assert (seconds[-1] - seconds[0], np.isnan(watts).sum(), np.diff(seconds).min() >= 0) == (
        span_s,
        missing_count,
        True,
    )


def test_shared_grid_files_match_their_rows(shared):
    paths = [*(shared / "data/grid").glob("*_prices_*"), shared / "data/grid/DE-LU_carbon_2023.csv.gz"]
    assert len(paths) == 5
    for path in paths:
        reader, index, factor = (read_price, 1, 1e-3) if "prices" in path.name else (read_carbon, 4, 1)
        with gzip.open(path, "rt") as file:
            expected_values = [float(row[index]) * factor for row in list(csv.reader(file))[1:]]
        np.testing.assert_allclose(read_with_fixes(reader, path)[0].values, expected_values)


def test_tariff_with_24_rows_every_day_is_localized(shared):
    path = shared / "data/grid/DE-LU_electricity_prices_2023.csv.gz"
    prices = read_price(path, TariffFormat(time_zone="Europe/Berlin"))
    assert (prices.times_s[0], len(prices.times_s)) == (pd.Timestamp("2022-12-31 23:00Z").timestamp(), 8759)
    assert sorted(np.diff(prices.times_s))[-2:] == [3600, 7200]
    assert any("DST skips" in note for note in prices.notes)
