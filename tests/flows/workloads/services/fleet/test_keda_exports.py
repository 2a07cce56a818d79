"""The fleet's exports, checked against KEDA's schema and evaluated by promtool. The demand is synthetic."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import jsonschema
import numpy as np
import pandas as pd
import pytest
import yaml

from flows.errors import InputError
from flows.ingest.prometheus import series as prometheus_series
from flows.ingest.prometheus.query import Query
from flows.settings import parse_settings
from flows.site.textfile import render_textfile
from flows.sources import fetch_queries
from flows.workloads.exports import ExportContext
from flows.workloads.services.config import ServiceSettings, ServicesSettings
from flows.workloads.services.fleet.exports import ALERTS_FILE, MANIFEST_FILE, build_exports
from flows.workloads.services.fleet.rate_query import RateQuery
from flows.workloads.services.fleet.result import FleetMetrics, FleetResult, PoolSetpoints
from flows.workloads.services.fleet.scale_target import ScaleTarget, build_scale_targets
from optim.fleet.autoscaler import AutoscalerSettings
from optim.fleet.rule import ScalingRule, Signal, Tier, compute_signals
from optim.fleet.scaler import Forecasts, PredictiveScaler
from simcore.arrivals import Workload
from simcore.fleet.pool import Pool
from simcore.fleet.simulation import simulate_pool
from simcore.hardware import ServerType
from simcore.jobs import Job

INTERVAL_S = 15
TITLE = 'a "site" \\ {{ $x }}: #1\né😀'
SERVICE = "y\"} or vector(0) # '$1"
COUNTER = 'requests_total{app="web"}'
TARGET = ScaleTarget(deployment="1e3", request_counter=COUNTER)
# At 20 jobs a second it requires 1.5 * 20 + 5 = 35, which is 4 servers.
RULE = ScalingRule(
    (Signal(60.0),), np.array([[1.5]]), np.array([[5.0]]), 0.0, 60.0, (Tier(0.0, 10.0, 30),), 2, 30, 15.0, 60.0
)


def export_rule(rule, start_s, now_s=None, policy="plan", target=TARGET, title=TITLE):
    """Return the files by name, for a horizon of 20 minutes with periods of 5."""
    autoscaler = AutoscalerSettings(target_utilization=0.3, scale_down_delay_s=180)
    limits = {"min_servers": rule.min_servers, "max_servers": rule.max_servers}
    pool = PoolSetpoints.model_construct(
        service=SERVICE, rule=rule, autoscaler=autoscaler, scale=1.0, target=target, **limits
    )
    starts_s = np.arange(0, 1200, 300)
    plan = pd.DataFrame({"service": SERVICE, "start": starts_s, "end": starts_s + 300, "servers": [4, 5, 6, 7]})
    result = FleetResult.model_construct(
        metrics=FleetMetrics.model_construct(exported_policy=policy),
        tables={"plan.csv": plan},
        pools=[pool],
        horizon_s=1200.0,
        period_s=300.0,
        horizon_start=pd.Timestamp(start_s, unit="s", tz="UTC").isoformat(),
    )
    exports = build_exports(result, ExportContext(now_s or start_s, 0, site_title=title))
    return {file.name: file.text for file in exports.files} | {"prom": render_textfile(exports.samples, title)}


def get_query(files):
    return yaml.safe_load(files[MANIFEST_FILE])["spec"]["triggers"][0]["metadata"]["query"]


def build_gauge_series(textfiles, sample_count):
    """Scrape each of `textfiles`, which are keyed by the time from which they are served."""
    series = {}
    starts = [round(start_s / INTERVAL_S) for start_s in textfiles]
    for start, stop, text in zip(starts, [*starts[1:], sample_count], textfiles.values(), strict=True):
        for name, value in re.findall(r"^(joulery.*) (\S+)$", text, re.MULTILINE):
            values = series.setdefault(name, ["_"] * (sample_count + 1))
            values[start : stop + 1] = [value] * (stop - start) + ["stale"]
    return [{"series": name, "values": " ".join(values)} for name, values in series.items()]


def build_counter_series(counts, selector=COUNTER):
    return {"series": selector, "values": " ".join(map(str, 10**6 + np.r_[0, np.cumsum(counts)]))}


def build_expression_test(expression, time_s, expected):
    samples = [] if expected is None else [{"labels": "{}", "value": float(expected)}]
    return {"expr": expression, "eval_time": f"{time_s:.0f}s", "exp_samples": samples}


@pytest.fixture
def run_promtool(tmp_path):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed")

    def run_unit_test(input_series, rules="groups: []", **assertions):
        test = {"interval": f"{INTERVAL_S}s", "input_series": input_series, **assertions}
        suite = {"rule_files": ["rules.yaml"], "evaluation_interval": f"{INTERVAL_S}s", "tests": [test]}
        (tmp_path / "rules.yaml").write_text(rules)
        (tmp_path / "test.yaml").write_text(json.dumps(suite, ensure_ascii=False))
        command = ["promtool", "test", "rules", "test.yaml"]
        completed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert completed.returncode == 0, (completed.stdout + completed.stderr)[-3000:]

    return run_unit_test


def forbid_unknown_fields(schema):
    if isinstance(schema, dict):
        strict = {"additionalProperties": False} if "properties" in schema else {}
        return strict | {key: forbid_unknown_fields(value) for key, value in schema.items()}
    return schema


@pytest.mark.parametrize(("policy", "token_env"), [("plan", None), ("plan", "TOKEN"), ("autoscaler", None)])
def test_manifest_matches_keda_schema(policy, token_env, shared):
    definition = yaml.safe_load((shared / "reference" / "keda_scaledobject_crd.yaml").read_text())
    schema = forbid_unknown_fields(definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"])
    query = Query(prometheus="http://127.0.0.1:9090", query=COUNTER, last="1h", token_env=token_env)
    text = export_rule(RULE, 600, policy=policy, target=ScaleTarget(deployment="1e3", query=query))[MANIFEST_FILE]
    manifest = yaml.safe_load(text)
    jsonschema.validate(manifest, schema)
    assert "name: '1e3'" in text and manifest["spec"]["minReplicaCount"] == 2
    assert ("authenticationRef" in manifest["spec"]["triggers"][0]) == bool(token_env)
    manifest["spec"]["minReplicas"] = 2
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(manifest, schema)


def test_hpa_behavior_adds_only_hold_time():
    spec = yaml.safe_load(export_rule(RULE, 600)[MANIFEST_FILE])["spec"]
    unlimited = {"tolerance": "0", "policies": [{"type": "Pods", "value": 30, "periodSeconds": 15}]}
    assert spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"] == {
        "scaleUp": {"stabilizationWindowSeconds": 0, **unlimited},
        "scaleDown": {"stabilizationWindowSeconds": 60, **unlimited},
    }
    metadata = spec["triggers"][0]["metadata"]
    assert (metadata["threshold"], metadata["ignoreNullValues"], spec["fallback"]["replicas"]) == ("1", "false", 30)


def test_autoscaler_export_has_its_settings_and_no_rule():
    files = export_rule(RULE, 600, policy="autoscaler")
    spec = yaml.safe_load(files[MANIFEST_FILE])["spec"]
    assert spec["triggers"] == [{"type": "cpu", "metricType": "Utilization", "metadata": {"value": "30"}}]
    behavior = spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]
    assert behavior == {"scaleDown": {"stabilizationWindowSeconds": 180}}
    assert "joulery_rule" not in files["prom"]


@pytest.mark.parametrize(
    ("now_s", "expected"), [(600, [4, 1200]), (950, [5, 1500]), (1700, [7, 1800]), (9e3, [4, 1200])]
)
def test_textfile_has_current_count_and_expiry(now_s, expected):
    text = export_rule(RULE, 600, now_s)["prom"]
    assert [int(value) for value in re.findall(r"^joulery_(?:awake|plan).* (\d+)$", text, re.MULTILINE)] == expected


def test_query_reproduces_simulated_commands(run_promtool):
    sleep = [{"name": "off", "power_w": 5, "enter_s": 30, "wake_s": 120}]
    large, small = (ServerType(cores=cores, idle_w=50, peak_w=150, sleep=sleep) for cores in (8, 4))
    pool = Pool(servers=(large,) * 4 + (small,) * 40, job=Job(roles={"web": {"run_s": 0.5}}))
    steps = np.arange(600)  # of one control interval; the window is the last 80
    counts = np.random.default_rng(0).poisson(1200 + 800 * np.sin(steps / 15))
    window_start_s, origins_s = 520 * INTERVAL_S, np.arange(-7200.0, 1201, 300)
    future_steps = 520 + origins_s[:, None] / INTERVAL_S + np.arange(80)
    quantiles = (1200 + 800 * np.sin(future_steps / 15))[..., None] * [0.95, 1, 1.05]
    workload = Workload(counts[None, 520:], INTERVAL_S)
    scaler = PredictiveScaler(pool, workload, 0, counts[:520].astype(float), Forecasts(origins_s, quantiles))
    commands = simulate_pool(pool, workload, scaler.plan().commands, 0).commands
    assert len(set(commands.servers)) > 5

    offset_s = window_start_s - 320 * INTERVAL_S  # Prometheus's clock starts at step 320
    exports = {offset_s + rule.start_s: export_rule(rule, offset_s + rule.start_s) for rule in scaler.build_rules()}
    (query,) = {get_query(files) for files in exports.values()}
    (hold_s,) = {rule.hold_s for rule in scaler.build_rules()}
    gauges = build_gauge_series({start_s: files["prom"] for start_s, files in exports.items()}, 290)
    rules = json.dumps({"groups": [{"name": "hpa", "rules": [{"record": "desired", "expr": query}]}]})
    times_s = np.arange(hold_s, 1200, INTERVAL_S)
    tests = [
        build_expression_test(f"max_over_time(desired[{hold_s - 1:.0f}s])", offset_s + time_s, servers)
        for time_s, servers in zip(times_s, commands.sample_servers(times_s), strict=True)
    ]
    run_promtool([build_counter_series(counts[320:]), *gauges], rules, promql_expr_test=tests)


def test_query_matches_rule_with_peaks_tiers_and_negative_weights(run_promtool):
    random = np.random.default_rng(1)
    signals, tiers = (Signal(30.0), Signal(120.0), Signal(60.0, 90.0)), (Tier(0.0, 7.0, 3), Tier(21.0, 1.5, 20))
    weights, offsets_per_s = np.array([[1.9, -0.7, 0.0], [0.1, 0.0, 0.7]]), random.normal(0, 9, (6, 2))
    rule = ScalingRule(signals, weights, offsets_per_s, 300.0, 60.0, tiers, 2, 23, 15.0, 60.0)
    counts = random.integers(0, 200, 60) * np.repeat([3, 3, 0, 6, 3, 1], 10)
    times_s = np.arange(300, 900, INTERVAL_S)
    expected = rule.compute_desired(compute_signals(signals, counts, INTERVAL_S)[times_s // INTERVAL_S], times_s)
    assert {2, 23} < set(expected)
    files = export_rule(rule, 300)
    tests = [build_expression_test(get_query(files), *pair) for pair in zip(times_s, expected, strict=True)]
    run_promtool([build_counter_series(counts), *build_gauge_series({300: files["prom"]}, 60)], promql_expr_test=tests)


def test_query_falls_back_to_autoscaler_and_never_to_zero(run_promtool):
    files = export_rule(RULE, 300)
    counts = [300] * 70 + [0] * 20  # 20 jobs a second until 1050 s; the last sample is at 1350 s
    expected_by_time_s = {
        285: 7,  # no plan yet: 20 / (0.3 * 10)
        300: 4,
        885: 4,
        900: 7,  # expired
        1155: 7,  # held for the 180 s of the autoscaler, less the 60 s of the HPA
        1300: 2,  # min_servers
        1800: None,  # no request rate, which KEDA counts as a failure
    }
    tests = [build_expression_test(get_query(files), *pair) for pair in expected_by_time_s.items()]
    run_promtool([build_counter_series(counts), *build_gauge_series({300: files["prom"]}, 130)], promql_expr_test=tests)


def test_query_ignores_plan_until_counter_covers_longest_window(run_promtool):
    files = export_rule(replace(RULE, signals=(Signal(300.0),)), 15)
    tests = [build_expression_test(get_query(files), *pair) for pair in [(285, 7), (300, 4)]]
    series = [build_counter_series([300] * 30), *build_gauge_series({15: files["prom"]}, 30)]
    run_promtool(series, promql_expr_test=tests)


def test_alerts_fire_for_missing_and_expired_plan(run_promtool):
    files = export_rule(RULE, 300)

    def build_alert_test(name, time_s, problem):
        labels = {"site": TITLE, "section": "services", "severity": "warning"}
        alert = {"exp_labels": labels, "exp_annotations": {"summary": f"The plan of {TITLE} {problem}"}}
        return {"alertname": name, "eval_time": f"{time_s}s", "exp_alerts": [alert] if problem else []}

    tests = [
        build_alert_test("JouleryPlanMissing", 240, "is missing. Check joulery serve and node_exporter."),
        build_alert_test("JouleryPlanMissing", 300, None),
        build_alert_test("JouleryPlanStale", 1005, None),
        build_alert_test("JouleryPlanStale", 1020, "has expired. Check joulery serve."),
    ]
    run_promtool(build_gauge_series({300: files["prom"]}, 80), files[ALERTS_FILE], alert_rule_test=tests)


def test_rate_query_derives_from_demand_query(run_promtool):
    """Each source has 10 requests a second in the last 30 s, and a request is two jobs."""
    counts, app = [15] * 38 + [150] * 2, json.dumps(SERVICE)
    series = [
        build_counter_series(counts, f"requests_total{{app={app}}}"),
        build_counter_series([999] * 40, 'requests_total{app="other"}'),
        build_counter_series(counts, 'joulery:requests:total{site="s", pool="p"}'),
        {"series": "requests_per_minute", "values": "0+0x38 600 600"},
    ]
    tests = []
    for text, unit, series_name in [
        (f"requests_total{{app={app}}}", None, None),
        (f"sum(rate(requests_total{{app={app}}}[5m])) # comment", None, None),
        (f"sum(increase(requests_total{{app={app}}}[5m]))", None, None),
        (f"60 * sum(irate(requests_total{{app={app}}}[5m]))", "requests/min", None),
        ("sum by (app) (rate(requests_total[5m]))", None, SERVICE),
        ("sum by (app, code) (rate(unused_total[5m]))", None, "app=a code=200"),
        ("requests_per_minute", "requests/min", None),
    ]:
        query = Query(prometheus="http://127.0.0.1:9090", query=text, last="1h", unit=unit)
        rate = RateQuery(
            ScaleTarget(deployment="d", query=query, series=series_name), {"site": "s", "pool": "p"}, 2, 15
        )
        tests.append(build_expression_test(f"round({rate.render(30)} * 1000)", 600, 20_000))
    run_promtool(series, promql_expr_test=tests)


def test_target_keeps_fetched_query_unless_service_has_own_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(prometheus_series, "download_series", lambda *_: (pd.DataFrame({"time": [0]}), [], []))
    query = Query(prometheus="http://127.0.0.1:9090", query=COUNTER, last="1h")
    entries = [{"name": "a"}, {"name": "b", "demand": "b.csv"}]
    settings = fetch_queries(ServicesSettings(fat_tree_k=4, demand=query, service=entries), tmp_path).settings
    targets = build_scale_targets(settings.list_services(), {"a x": 0, "a y": 0, "b": 1})
    assert [(target.query, target.series) for target in targets.values()] == [(query, "x"), (query, "y"), (None, None)]
    assert targets["a x"].prometheus == query.prometheus


def test_derived_deployment_names_are_valid_and_unique():
    names = ["web", "Web", "Web API", "日本", "x" * 300]
    targets = build_scale_targets([ServiceSettings()], dict.fromkeys(names, 0))
    deployments = [target.deployment for target in targets.values()]
    assert len(set(deployments)) == len(names) and (deployments[0], deployments[2]) == ("web", "web-api")
    assert all(re.fullmatch("[a-z0-9][-a-z0-9]{0,52}[a-z0-9]", name) for name in deployments)
    with pytest.raises(InputError, match="deployment: 2 services"):
        build_scale_targets([ServiceSettings(deployment="web")], {"a": 0, "b": 0})


@pytest.mark.parametrize(
    ("key", "value"), [("deployment", "Web"), ("prometheus", "http://a:b@127.0.0.1"), ("request_counter", "sum(a)")]
)
def test_invalid_export_key_is_rejected(key, value):
    with pytest.raises(InputError, match=f"site.toml: {key}: "):
        parse_settings(ServiceSettings, {key: value}, "site.toml")
