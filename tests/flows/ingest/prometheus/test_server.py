"""Queries against a real Prometheus, which is filled with synthetic series whose answers are known."""

import json
import shutil
import socket
import subprocess
import time

import httpx
import numpy as np
import pandas as pd
import pytest

from flows import InputError
from flows.analyses.forecast.config import ForecastSettings
from flows.ingest.formats.demand import read_demand
from flows.ingest.formats.demand_columns import Trace
from flows.ingest.formats.meter import MeterLog, read_meter
from flows.settings import parse_settings
from flows.sources import fetch_queries

START_S, STEPS = 1_700_000_000, 12_000
END = pd.Timestamp(START_S + STEPS, unit="s", tz="UTC").isoformat()
COUNTS = np.random.default_rng(0).poisson([[20], [5]], (2, STEPS))  # of two instances, in each second
RESTART = 11_500  # the second after which the instance b counts from zero again
WATTS = np.where(np.arange(600) // 100 % 2, 150, 100)  # in each of the last 600 seconds


def build_probe_series():
    """Series with a scrape every 5 s for 1,800 s. A `pod` label changes after 630 s."""
    times_s = range(STEPS - 1800, STEPS + 1, 5)
    pods = {"old": times_s[:126], "new": times_s[126:]}
    series = {
        f'latency_bucket{{le="{bound}"}}': [(time_s, time_s * rate) for time_s in times_s]
        for bound, rate in {"0.1": 7, "0.5": 8, "1": 10, "+Inf": 10}.items()
    }
    series["node_rapl_package_joules_total"] = [(time_s, (time_s - times_s[0]) * 100 % 29_000) for time_s in times_s]
    series['rack_watts{node="b",pod="stable"}'] = [(time_s, 50) for time_s in times_s]
    series['orders_total{app="shop"}'] = [(time_s, time_s * 4) for time_s in times_s]
    series['orders_total{app="mail"}'] = [(time_s, time_s * 2) for time_s in pods["new"]]
    for index, (pod, pod_times_s) in enumerate(pods.items()):
        series |= {
            f'rack_watts{{node="a",pod="{pod}"}}': [(time_s, 200) for time_s in pod_times_s],
            f'rack_joules_total{{pod="{pod}"}}': [(time_s, time_s * 200 + index * 5000) for time_s in pod_times_s],
            f'visits_total{{pod="{pod}"}}': [(time_s, (time_s - pod_times_s[0]) * 10) for time_s in pod_times_s],
            f'DCGM_FI_DEV_POWER_USAGE_INSTANT{{UUID="z",pod="{pod}"}}': [
                (time_s, 300 - 100 * index) for time_s in pod_times_s
            ],
        }
    for index, lifetime_s in enumerate([times_s, times_s[:20], times_s[:20], times_s[-20:]]):
        series[f'job_watts{{pod="{index}"}}'] = [(time_s, 10) for time_s in lifetime_s]
    return series


def build_openmetrics():
    totals = np.pad(COUNTS.cumsum(axis=1), [(0, 0), (1, 0)])
    totals[1, RESTART + 1 :] -= totals[1, RESTART]
    recent = range(STEPS - 600, STEPS + 1)
    series = {
        'requests_total{instance="a",app="shop"}': enumerate(totals[0]),
        'requests_total{instance="b",app="mail"}': enumerate(totals[1]),
        "queue_rate": ((time_s, {11_900: "NaN", 11_950: "+Inf"}.get(time_s, 120)) for time_s in recent),
        "broken_rate": ((time_s, 3) for time_s in recent if not 11_700 < time_s <= 11_800),
        "node_energy_joules_total": zip(recent, np.r_[0, WATTS.cumsum()], strict=True),
        "node_power_watts": ((time_s, 200) for time_s in recent[::15]),
        'DCGM_FI_DEV_POWER_USAGE{UUID="x",GPU_I_ID="1"}': ((time_s, 250) for time_s in recent),
        'DCGM_FI_DEV_POWER_USAGE{UUID="x",GPU_I_ID="2"}': ((time_s, 250) for time_s in recent),
        'DCGM_FI_DEV_POWER_USAGE{UUID="y"}': ((time_s, 70) for time_s in recent),
        "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": ((time_s, time_s * 80_000) for time_s in recent),
    } | build_probe_series()
    lines = [f"{name} {value} {START_S + time_s}\n" for name, samples in series.items() for time_s, value in samples]
    return "".join(lines) + "# EOF\n"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        pytest.skip("prometheus and promtool are not installed")
    directory = tmp_path_factory.mktemp("prometheus")
    (directory / "series.txt").write_text(build_openmetrics())
    (directory / "prometheus.yml").write_text("")
    backfill_command = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "series.txt", "data"]
    subprocess.run(backfill_command, cwd=directory, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host = f"127.0.0.1:{listener.getsockname()[1]}"
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={host}"]
    limit = "--query.max-samples=15000"  # less than a whole chunk of the two counters
    with subprocess.Popen(["prometheus", *options, limit], cwd=directory, stderr=subprocess.DEVNULL) as server:
        try:
            while not is_ready(f"http://{host}"):
                assert server.poll() is None, "Prometheus did not start"
                time.sleep(0.05)
            yield f"http://{host}"
        finally:
            server.kill()


def is_ready(address):
    try:
        return httpx.get(f"{address}/-/ready", trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.fixture
def keys(address):
    return {"prometheus": address, "last": 600, "step": 1, "end": END}


@pytest.fixture
def demand(keys, tmp_path):
    def read_query(query, **overrides):
        fetched = fetch_queries(parse_settings(Trace, {"demand": keys | {"query": query} | overrides}), tmp_path)
        return read_demand(fetched.settings), fetched

    return read_query


@pytest.fixture
def meter(keys, tmp_path):
    def read_query(query, **overrides):
        fetched = fetch_queries(parse_settings(MeterLog, {"meter": keys | {"query": query} | overrides}), tmp_path)
        return read_meter(fetched.settings).meter

    return read_query


def test_query_over_11000_steps_returns_each_count_once(address, demand):
    params = {"query": "requests_total", "start": START_S, "end": START_S + STEPS, "step": 1}
    assert "11,000" in httpx.get(f"{address}/api/v1/query_range", params=params, trust_env=False).json()["error"]
    actual, _ = demand('requests_total{instance="a"}', last=STEPS)
    assert (actual.start_s, actual.step_s) == (START_S, 1)
    np.testing.assert_allclose(*actual.values.values(), COUNTS[0])


def test_instances_are_summed_within_sample_limit_and_reset_is_unknown(demand):
    actual, fetched = demand("requests_total", last=STEPS)
    expected = COUNTS.sum(axis=0).astype(float)
    expected[RESTART] = np.nan
    np.testing.assert_allclose(*actual.values.values(), expected)
    assert any("added up" in note for note in fetched.results[0].notes)


def test_grouped_rate_returns_aligned_series_per_group(demand):
    actual, _ = demand("sum by (app) (rate(requests_total[20s]))", step=20, last=400)
    for name, counts in zip(["shop", "mail"], COUNTS, strict=True):
        # Prometheus 3 leaves out a window's first sample, and extrapolates.
        np.testing.assert_allclose(actual.values[name], counts[-400:].reshape(-1, 20).sum(axis=1), rtol=0.08)


def test_non_finite_samples_are_unknown_and_unit_is_converted(demand):
    actual, fetched = demand("queue_rate", unit="requests/min")
    (values,) = actual.values.values()
    assert np.flatnonzero(np.isnan(values)).tolist() == [499, 549]
    np.testing.assert_allclose(values[~np.isnan(values)], 2)
    assert "Samples that were NaN or infinite count as unknown: 2." in fetched.results[0].notes


def test_stale_samples_during_outage_are_unknown(demand):
    (values,) = demand("broken_rate", unit="requests/s")[0].values.values()
    assert np.isnan(values[303:400]).all()
    assert (np.r_[values[:300], values[400:]] == 3).all()


@pytest.mark.parametrize(
    ("query", "overrides", "energy_j"),
    [
        ("node_energy_joules_total", {}, WATTS.sum()),
        ("node_energy_joules_total", {"step": 40}, WATTS.sum()),
        ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", {}, 80 * 600),
    ],
)
def test_energy_counter_preserves_total_energy(meter, query, overrides, energy_j):
    actual = meter(query, **overrides)
    assert actual.watts @ (actual.end_s - actual.start_s) == pytest.approx(energy_j)
    assert (actual.start_s[0], actual.end_s[-1]) == (START_S + STEPS - 600, START_S + STEPS)


def test_energy_rate_is_aligned_with_its_window(meter):
    actual = meter("sum(rate(node_energy_joules_total[20s]))", step=20)
    np.testing.assert_allclose(actual.watts, WATTS[(actual.start_s - START_S - STEPS + 600).astype(int)])


@pytest.mark.parametrize(
    ("query", "overrides", "watts"),
    [
        ("node_power_watts", {}, 200),
        ("node_power_watts / 1000", {"unit": "kW"}, 200),
        ("DCGM_FI_DEV_POWER_USAGE", {}, 250 + 70),
        ("sum(max by (UUID) (DCGM_FI_DEV_POWER_USAGE))", {}, 250 + 70),
    ],
)
def test_power_counts_each_gpu_once(meter, query, overrides, watts):
    np.testing.assert_allclose(meter(query, **overrides).watts, watts)


@pytest.mark.parametrize(
    "query",
    [
        "sum(DCGM_FI_DEV_POWER_USAGE)",
        "SUM(DCGM_FI_DEV_POWER_USAGE)",
        "sum(sum(DCGM_FI_DEV_POWER_USAGE) by (UUID))",
        "sum(max by (UUID, GPU_I_ID) (DCGM_FI_DEV_POWER_USAGE))",
        'sum({__name__="DCGM_FI_DEV_POWER_USAGE"})',
        "sum(avg_over_time(DCGM_FI_DEV_POWER_USAGE[20s] offset 1s))",
        "5 * max(node_power_watts) - sum(DCGM_FI_DEV_POWER_USAGE)",
        "max(node_power_watts) + sum(DCGM_FI_DEV_POWER_USAGE)",
    ],
)
def test_sum_over_mig_slices_is_rejected(meter, query):
    with pytest.raises(InputError, match="MIG slices"):
        meter(query, unit="W", step=20)


@pytest.mark.parametrize("query", ["sum(rate(latency_bucket[5m]))", "latency_bucket", "rate(latency_bucket{}[5m])"])
def test_summed_buckets_are_rejected_with_corrected_query(demand, query):
    overrides = {"step": 60} | ({} if "rate" in query else {"unit": "requests"})
    with pytest.raises(InputError, match="buckets of a histogram") as error:
        demand(query, **overrides)
    actual, _ = demand(str(error.value).split("`")[1], **overrides)
    np.testing.assert_allclose(*actual.values.values(), 10 * 60)


def test_maximum_over_buckets_is_accepted(demand):
    np.testing.assert_allclose(*demand("max(rate(latency_bucket[5m]))", step=60)[0].values.values(), 10 * 60)


def test_counter_that_wraps_within_each_step_gives_true_power(meter):
    actual = meter("node_rapl_package_joules_total", step=300, last=1500)
    np.testing.assert_allclose(actual.watts, 100)
    assert actual.seconds.sum() > 1400


@pytest.mark.parametrize("default", ["or vector(0)", "OR vector(0)"])
def test_zero_default_fills_groups_and_adds_no_series(demand, default):
    actual, _ = demand(f"sum by (app) (rate(orders_total[1m])) {default}", step=60, last=1680)
    assert {name: values[[0, -1]].tolist() for name, values in actual.values.items()} == {
        "mail": [0, 120],
        "shop": [240, 240],
    }


@pytest.mark.parametrize(
    ("query", "overrides", "watts"),
    [
        ("rack_watts", {}, 250),
        ("rack_watts", {"step": 1}, 250),
        ("rack_watts / 1000", {"unit": "kW"}, 250),
        ("rack_joules_total", {}, 200),
        ("rate(rack_joules_total[1m])", {}, 200),
    ],
)
def test_device_continues_after_pod_label_changes(meter, query, overrides, watts):
    actual = meter(query, **{"step": 60, "last": 1680} | overrides)
    np.testing.assert_allclose(actual.watts, watts)
    assert actual.seconds.sum() >= 1380


@pytest.mark.parametrize("query", ["sum({})", "sum(max by (UUID) ({}))", "sum(avg_over_time({}[1m]))"])
def test_gpu_is_counted_once_after_pod_label_changes(meter, query):
    actual = meter(query.format("DCGM_FI_DEV_POWER_USAGE_INSTANT"), step=60, last=1680)
    np.testing.assert_allclose(
        actual.watts, np.where(actual.start_s < START_S + STEPS - 1200 + 30 * ("[" not in query), 300, 200)
    )
    assert actual.seconds.sum() >= 1620


def test_period_with_absent_devices_is_reported_and_sum_resolves_it(meter, keys, tmp_path):
    query = keys | {"query": "job_watts", "step": 20, "last": 1800}
    fetched = fetch_queries(parse_settings(MeterLog, {"meter": query}), tmp_path)
    assert "only some devices have samples" in fetched.results[0].warnings[0]
    np.testing.assert_allclose(read_meter(fetched.settings).meter.watts, 30)
    with pytest.raises(InputError, match="sum the series in the query"):
        meter("job_watts", step=200, last=1600)
    assert meter("sum(job_watts)", step=20, last=1800).watts[[0, 45, -1]].tolist() == [30, 10, 20]


@pytest.mark.parametrize("seed", range(5))
def test_power_is_independent_of_step_and_range(meter, seed):
    generator = np.random.default_rng(seed)
    for query, watts in {"node_rapl_package_joules_total": 100, "rack_joules_total": 200, "rack_watts": 250}.items():
        step_s, last_s = int(generator.integers(2, 400)), int(generator.integers(1300, 1800))
        np.testing.assert_allclose(meter(query, step=step_s, last=last_s).watts, watts, err_msg=f"{query}, {step_s} s")


def test_demand_is_counted_once_after_pod_label_changes(demand):
    actual, _ = demand("visits_total", step=60, last=1680)
    np.testing.assert_allclose(*actual.values.values(), 10 * 60)


@pytest.mark.parametrize(
    ("query", "overrides", "message"),
    [
        ("missing_total", {}, "fewer than two finite values for the query from 2023-11-15T01:23:20Z"),
        ("sum(rate(requests_total[1m])", {}, "rejected the query .*parse error"),
        ("sum(requests_total)", {}, "take its rate first"),
        ("rate(latency_sum[1m])", {}, "unit cannot be inferred"),
        ("queue_rate", {}, "unit cannot be inferred"),
        ("-broken_rate", {"unit": "requests/s"}, "is negative"),
    ],
)
def test_invalid_demand_query_is_rejected(demand, query, overrides, message):
    with pytest.raises(InputError, match=message):
        demand(query, **overrides)


def test_forecast_command_reads_query_file_and_saves_series(joulery, keys, tmp_path):
    query = keys | {"query": 'requests_total{instance="a"}'}
    (tmp_path / "query.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in query.items()))
    result = joulery("forecast", tmp_path / "query.toml", "--model", "last-value", "--out", tmp_path / "out")
    assert result.status == 0, result.err
    saved = pd.read_csv(next((tmp_path / "out").rglob("prometheus-demand.csv")))
    np.testing.assert_allclose(saved["requests_per_second"], COUNTS[0, -600:])
    backtest = pd.read_csv(tmp_path / "out/backtest.csv").query("model == 'last-value'")
    np.testing.assert_allclose(backtest["actual"], COUNTS[0, -120:])


def test_gauge_and_covariates_are_read_from_queries(address, tmp_path):
    keys = {"prometheus": address, "last": "200s", "step": "10s", "end": pd.Timestamp(END).floor("10s").isoformat()}
    elapsed = f"vector(time() - {START_S + STEPS})"
    values = {
        "demand": keys | {"query": "0 - node_power_watts"},
        "rows": "gauges",
        "horizon": 3,
        "known": [keys | {"query": elapsed, "lead": "30s"}],
        "observed": [keys | {"query": "DCGM_FI_DEV_POWER_USAGE{UUID='y'}"}],
    }
    settings = fetch_queries(parse_settings(ForecastSettings, values), tmp_path).settings
    demand = settings.attach_covariates(read_demand(settings), settings, None)
    assert demand.values["0 - node_power_watts"].tolist() == [-200] * 20
    np.testing.assert_array_equal(demand.known[elapsed], [np.nan] * 3 + list(range(-190, 1, 10)))
    assert [values.tolist() for values in demand.observed.values()] == [[70] * 20]
    with pytest.raises(InputError, match="only to a known covariate"):
        fetch_queries(parse_settings(ForecastSettings, values | {"observed": values["known"]}), tmp_path)
