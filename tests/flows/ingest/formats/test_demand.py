import numpy as np
import pytest

from flows import InputError
from flows.ingest.formats.demand import read_demand
from flows.ingest.formats.demand_columns import Trace

NAN = np.nan


def read_trace(tmp_path, header, rows, /, **options):
    path = tmp_path / "trace.csv"
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return read_demand(Trace(demand=path, **options))


def get_single_series(demand):
    (values,) = demand.values.values()
    return values


def test_gaps_are_nan_and_duplicates_count_once(tmp_path):
    demand = read_trace(tmp_path, "time,count", [(60, 2), (0, 1), (60, 2), (120, ""), (240, 5), (300, 0)])
    np.testing.assert_equal(get_single_series(demand), [1, 2, NAN, NAN, 5, 0])
    assert [word for word in ("order", "repeated", "2 steps") if word not in " ".join(demand.notes)] == []


def test_resampling_sums_counts_and_extrapolates_gaps(tmp_path):
    rows = [(0, 1), (1, 3), (2, 5), (4, ""), (5, ""), (6, 9)]
    np.testing.assert_equal(get_single_series(read_trace(tmp_path, "time,count", rows, step="2s")), [4, 10, NAN])


def test_rates_become_counts(tmp_path):
    assert get_single_series(read_trace(tmp_path, "time,rps", [(0, 2), (15, 4), (30, 1)])).tolist() == [30, 60, 15]


@pytest.mark.parametrize(
    ("header", "per_s"),
    [
        ("sum(rate(http_total[5m]))", 6),
        ("Requests/sec", 6),
        ("requests [1/s]", 6),
        ("requests_per_minute", 0.1),
        ("hits", 0.02),
    ],
)
def test_rate_period_is_inferred_from_header(tmp_path, header, per_s):
    assert get_single_series(
        read_trace(tmp_path, f"time,{header}", [(300 * row, 6) for row in range(12)])
    ) / 300 == pytest.approx(per_s)


def test_counter_requires_totals_option(tmp_path):
    rows = [(15 * row, 900 + 150 * row if row < 198 else 150 * (row - 198)) for row in range(200)]
    with pytest.raises(InputError, match="like a counter"):
        read_trace(tmp_path, "time,value", rows)
    np.testing.assert_equal(
        get_single_series(read_trace(tmp_path, "time,value", rows, rows="totals")), [150] * 197 + [NAN, 150]
    )


def test_series_keep_sampling_phase(tmp_path):
    rows = [(60 * row + delay_s, name, 600) for row in range(30) for name, delay_s in [("a", 0), ("b", 17)]]
    demand = read_trace(tmp_path, "time,service,count", rows)
    assert (demand.step_s, demand.filled.tolist()) == (60, [[600] * 30] * 2)


def test_minute_resolution_discards_arrival_times(tmp_path):
    counts = np.random.default_rng(0).poisson(500, 20)
    demand = read_trace(
        tmp_path, "time,status", [(f"2027-01-01 10:{minute:02}", 200) for minute in np.arange(20).repeat(counts)]
    )
    assert (demand.step_s, demand.requests_s, get_single_series(demand).tolist()) == (60, {}, counts[:-1].tolist())


def test_sampling_jitter_is_tolerated(tmp_path):
    delay_s = np.arange(400) * 15 + np.random.default_rng(0).uniform(0, 0.3, 400).round(3)
    demand = read_trace(tmp_path, "time,count", zip(delay_s, np.arange(400) % 7, strict=True))
    assert (demand.step_s, get_single_series(demand).tolist()) == (15, (np.arange(400) % 7).tolist())


def test_request_log_keeps_arrival_times(tmp_path):
    times_s = np.sort(np.random.default_rng(0).uniform(100, 160, 500)).round(3)
    demand = read_trace(tmp_path, "timestamp,bytes", zip(times_s, range(500), strict=True), step="10s")
    assert get_single_series(demand).tolist() == np.histogram(times_s, np.arange(100, 151, 10))[0].tolist()
    assert demand.requests_s["requests"] == pytest.approx(times_s[times_s < 150] - 100)


def test_second_resolution_log_is_read_as_requests(tmp_path):
    counts = np.random.default_rng(0).poisson(8, 60)
    rows = [(second, 200) for second in np.arange(60).repeat(counts)]
    assert get_single_series(read_trace(tmp_path, "time,status", rows)).tolist() == counts[:-1].tolist()


def test_long_and_wide_formats_give_equal_series(tmp_path):
    long = read_trace(tmp_path, "series,time,count", [("a", 0, 1), ("a", 1, 2), ("b", 0, 3), ("b", 1, 4)])
    wide = read_trace(tmp_path, "time,a,b", [(0, 1, 3), (1, 2, 4)], value_column=["a", "b"])
    for demand in (long, wide):
        assert {name: values.tolist() for name, values in demand.values.items()} == {"a": [1, 2], "b": [3, 4]}


def test_until_uses_trace_local_time(tmp_path):
    rows = [(f"2027-01-01T10:0{minute}:00+02:00", minute) for minute in range(6)]
    demand = read_trace(tmp_path, "time,count", rows, until="2027-01-01T10:04:00")
    assert get_single_series(demand).tolist() == [0, 1, 2, 3]
    assert demand.format_step_times(4) == "2027-01-01T10:04:00+02:00"


REGULAR_ROWS = [(f"2027-01-01 10:{minute:02}", 5) for minute in range(30)]


@pytest.mark.parametrize(
    ("header", "rows", "options", "message"),
    [
        ("time,count", [(0, 1), (1, -2)], {}, "line 3.*below zero"),
        ("time,count", [(0, 1), (1, 2), (1, 3)], {}, "line 4.*is duplicated"),
        ("time,count", [(0, ""), (1, "")], {}, "has no values"),
        ("time,count", [*REGULAR_ROWS, ("1970-01-01 00:00", 5)], {}, "line 32.*away from the rest"),
        ("time,count", REGULAR_ROWS, {"step": "1s"}, "one row every 1 min"),
        ("time,count", REGULAR_ROWS, {"until": 600}, "until.*has dates"),
        ("time,count", [(0, 1), (1, 1), (2, 1), (10**8, 1)], {}, "the limits are"),
        ("time,a,b", [(time, 1, 2) for time, _ in REGULAR_ROWS], {}, "value_column"),
        ("time", [(time,) for time, _ in REGULAR_ROWS], {}, "rows"),
        ("time,count", [(second, 5) for second in [*range(0, 9000, 300), *range(9000, 12000, 60)]], {}, "one step"),
        ("time,host,count", [(time, host, 5) for time, _ in REGULAR_ROWS for host in "ab"], {}, "series_column"),
        ("time,calls", [(60 * row, 5) for row in range(60) if row * row % 7 < 3], {}, "one request or a count"),
        ("date,count", [(46000 + day, 5) for day in range(9)], {}, "time_unit"),
        ("opened,closed,count", [(time, time, count) for time, count in REGULAR_ROWS], {}, "time_column"),
    ],
)
def test_invalid_trace_error_names_cause_or_setting(tmp_path, header, rows, options, message):
    with pytest.raises(InputError, match=message):
        read_trace(tmp_path, header, rows, **options)


@pytest.mark.parametrize(
    ("name", "step_s", "steps", "gaps"),
    [
        ("twitter_2021_per_second.csv", 1, 84_600, 0),
        ("worldcup98_per_minute.csv", 60, 125_310, 10),
        ("marenostrum3_2015_90s.csv", 90, 35_136, 6),
        ("AzureLLMInferenceTrace_conv.csv", 1, 3502, 0),
        ("mooncake_conversation_trace.jsonl", 3, 1179, 0),
    ],
)
def test_public_traces_need_no_options(shared, name, step_s, steps, gaps):
    demand = read_demand(Trace(demand=shared / "data" / "demand" / name))
    assert (demand.step_s, demand.step_count, np.isnan(get_single_series(demand)).sum()) == (step_s, steps, gaps)
