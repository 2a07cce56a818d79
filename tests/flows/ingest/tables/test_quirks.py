"""Format variations that only some exports have."""

import numpy as np
import pandas as pd
import pytest

from flows import InputError
from flows.ingest.formats.demand import read_demand
from flows.ingest.formats.demand_columns import Trace
from flows.ingest.formats.meter import MeterLog, read_meter
from flows.ingest.formats.tariff import TariffFormat, read_carbon, read_price
from flows.ingest.tables.containers import read_table
from flows.ingest.tables.table import Table

START_S = 1799834400  # date -u -d '2027-01-13 10:00' +%s
ENTRY = '10.0.0.{} - frank [13/Jan/2027:11:{:02}:{:02} +0100] "GET /a,b;c?d=[1] HTTP/1.1" 200 512'


@pytest.fixture
def write_file(tmp_path):
    def write_lines(*lines, name="file.csv"):
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return tmp_path / name

    return write_lines


def read_counts(path, **options):
    (values,) = read_demand(Trace(demand=path, **options)).values.values()
    return values.tolist()


@pytest.mark.parametrize(
    ("header", "cell", "count"),
    [
        ("Requests (thousands)", "1.5", 1500),
        ("Requests (in thousands)", "1.5", 1500),
        ("requests_thousands", "1.5", 1500),
        ("Requests [x1000]", "1.5", 1500),
        ("Requests ('000)", "1.5", 1500),
        ("Requests (k)", "1.5", 1500),
        ("Hits (M)", "1.5", 1.5e6),
        ("Millions of requests", "1.5", 1.5e6),
        ("load (k req/s)", "1.5", 90_000),
        ("krps", "1.5", 90_000),
        ("requests", "1.5k", 1500),
        ("requests", "2 req/s", 120),
        ("requests per 5 minutes", "10", 2),
        ("Requests/day", "2880", 2),
        ("top 1000 requests", "7", 7),
        ("requests_ok", "7", 7),
        ("errors per million", "7", 7),
    ],
)
def test_multipliers_and_rates_scale_counts(write_file, header, cell, count):
    assert read_counts(write_file(f"time,{header}", *(f"{60 * row},{cell}" for row in range(5)))) == pytest.approx(
        [count] * 5
    )


@pytest.mark.parametrize("ending", ["", ' "http://example.org/" "Mozilla/5.0 (X11; Linux) \\"x\\""'])
def test_access_log_is_read_as_requests(write_file, ending):
    lines = [ENTRY.format(second % 9, *divmod(second, 60)) + ending for second in [0, 2, 1, 59, 60, 61, 130]]
    demand = read_demand(Trace(demand=write_file(*lines, "", name="access.log.1"), step="1min"))
    assert (demand.values["requests"].tolist(), demand.start_s, demand.clock.offset_s) == ([4, 2], START_S, 3600)
    with pytest.raises(InputError, match="line 4: The line is not an access log entry"):
        read_counts(write_file(*lines[:2], "", "core dumped", *lines[2:]))


@pytest.mark.parametrize("first", [0, 1])
def test_hour_column_accepts_zero_or_one_base(write_file, first):
    prices = read_price(
        write_file("Date,Hour,Price (EUR/kWh)", *(f"2027-01-13,{first + hour},{hour}" for hour in range(24)))
    )
    assert prices.times_s[10] == START_S
    assert prices.values.tolist() == list(range(24))


def test_short_rows_are_reported(write_file):
    table = read_table(write_file("time,count,remark", "0,1,first", "", "1,2", "2,3"))
    assert table.read_text("remark").tolist() == ["first", "", ""]
    assert table.notes == ["file.csv: the missing last cells of 2 short rows were taken as empty. The first is line 4."]


def test_decimal_mark_is_inferred_from_other_columns(write_file):
    assert read_table(write_file("a;b", "1.200;0,5", "13;2")).read_numbers("a").tolist() == [1200, 13]
    assert read_table(write_file("a;b", "1.200;0.5", "13;2")).read_numbers("a").tolist() == [1.2, 13]


def test_duration_accepts_hours_minutes_seconds(write_file):
    assert read_table(write_file("name,runtime", "a,1:05:00", "b,26:00:00.5")).read_numbers(
        "runtime", "s"
    ).tolist() == [
        3900,
        93600.5,
    ]


def test_utc_header_overrides_time_zone(write_file):
    path = write_file("Datetime (UTC),price", "2027-01-13 10:00,1")
    assert read_price(path, TariffFormat(time_zone="Asia/Tokyo")).times_s.tolist() == [START_S]


@pytest.mark.parametrize(
    ("header", "cell", "options", "per_kwh"),
    [
        ("price", "-0.25", {}, -0.25),
        ("price", "($0.25)", {}, -0.25),
        ("price", "25 ct/kWh", {}, 0.25),
        ("price", "250 €/MWh", {}, 0.25),
        ("Price (per MWh)", "£250", {}, 0.25),
        ("price", "250", {"price_unit": "EUR/MWh"}, 0.25),
        ("price (p/kWh)", "25", {"price_unit": "EUR/MWh"}, 0.25),
        ("DE,FR", "1,250", {"price_column": "FR", "price_unit": "EUR/MWh"}, 0.25),
    ],
)
def test_price_units_convert_to_kwh(write_file, header, cell, options, per_kwh):
    prices = read_price(write_file(f"time,{header}", f"0,{cell}"), TariffFormat(**options))
    assert prices.values.tolist() == pytest.approx([per_kwh])


@pytest.mark.parametrize(
    ("reader", "header", "cell", "message"),
    [
        (read_price, "DE,FR", "1,2", "Set price_column"),
        (read_price, "DE", "80", "Set price_unit"),
        (read_price, "price", "5 kW", "not a unit of currency"),
        (read_carbon, "carbon,co2 direct", "1,2", "Set carbon_column"),
        (read_carbon, "carbon (oz/MWh)", "1", "has no mass unit"),
    ],
)
def test_ambiguous_tariff_is_rejected(write_file, reader, header, cell, message):
    with pytest.raises(InputError, match=message):
        reader(write_file(f"time,{header}", f"0,{cell}"))


def test_dst_gap_requires_time_zone(write_file):
    moments = pd.Timestamp("2027-03-27 23:00Z") + pd.to_timedelta(np.arange(0, 14400, 45), "s")
    path = write_file("time", *moments.tz_convert("Europe/Berlin").strftime("%F %T"))
    with pytest.raises(InputError, match=r"03:00:00.*time_zone"):
        read_counts(path, rows="requests")
    assert read_counts(path, rows="requests", step="1h", time_zone="Europe/Berlin") == [80] * 3


def test_batched_requests_are_counted_per_period(write_file):
    rng = np.random.default_rng(0)
    sizes, ticks_s = rng.poisson(9, 50) + 1, 3 * np.arange(50) + np.r_[0, rng.choice([-0.001, 0, 0.001], 49)]
    assert read_counts(write_file("time", *map(str, ticks_s.repeat(sizes)))) == sizes[:-1].tolist()


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize("outliers", [[0], [0, 4_000_000_000]])
def test_outlier_timestamp_is_rejected_before_binning(write_file, rows, outliers):
    path = write_file("time,value", *(f"{second},5" for second in [*range(START_S, START_S + rows), *outliers]))
    for read in (
        read_counts,
        lambda path: read_counts(path, rows="requests"),
        lambda path: read_meter(MeterLog(meter=path)),
    ):
        with pytest.raises(InputError, match=f"line {rows + 2}, column 'time': '0' is"):
            read(path)


@pytest.mark.parametrize("seed", range(12))
def test_preload_matches_full_parse(write_file, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    ms = START_S * 1000 + rng.integers(0, 90_000, 400)
    dates = pd.to_datetime(ms, unit="ms", utc=True)
    times = [ms / 1000, ms, dates.strftime("%F %T.%f"), dates.tz_convert("Asia/Kolkata").map(pd.Timestamp.isoformat)]
    names = rng.choice(["a", " a", "b"], 400)
    lines = [f'{time},{name},"x,\n""y"' for time, name in zip(times[seed % 4], names, strict=True)]
    lines.insert(300, ["", ",,", f"{times[seed % 4][0]},b"][seed % 3])
    trace = Trace(demand=write_file("time,service,agent", *lines), step="10s")
    preloaded = read_demand(trace)
    monkeypatch.setattr(Table, "preload_columns", lambda *_: None)
    np.testing.assert_equal(vars(preloaded), vars(read_demand(trace)))
    assert preloaded.values["a"].tolist() == np.bincount((ms[names != "b"] - START_S * 1000) // 10_000)[:8].tolist()


@pytest.mark.parametrize("series", [2, 30])
def test_requests_are_counted_by_series(write_file, series):
    rng = np.random.default_rng(series)
    times_s, codes = rng.uniform(0, 50, 900).round(3), rng.integers(series, size=900)
    lines = [f"{time},s{code}" for time, code in zip(times_s, codes, strict=True)]
    demand = read_demand(Trace(demand=write_file("time,service", *lines), step="10s"))
    assert {name: values.tolist() for name, values in demand.values.items()} == {
        f"s{code}": np.histogram(times_s[codes == code], range(0, 51, 10))[0][:4].tolist() for code in range(series)
    }


def test_quoted_newlines_span_parser_blocks(write_file):
    agent = '"' + "1,x\n" * 500 + '"'
    table = read_table(write_file("time,agent", *(f"{row},{agent}" for row in range(1200))), ["time", "agent"])
    table.preload_columns("time")
    assert table.read_times("time").seconds.tolist() == list(range(1200))
