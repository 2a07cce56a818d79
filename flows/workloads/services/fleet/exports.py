"""The fleet's exports: KEDA's manifest, the gauges that it reads, and the alerts for a plan that has expired."""

from collections.abc import Iterator

from flows.workloads.exports import (
    ExportContext,
    ExportFile,
    Exports,
    MetricSample,
    build_expiry_sample,
    convert_to_seconds,
    resolve_data_time_s,
)
from flows.workloads.services.fleet import manifests
from flows.workloads.services.fleet.rate_query import RateQuery
from flows.workloads.services.fleet.result import FleetResult, PoolSetpoints
from flows.workloads.services.fleet.rule_query import iter_rule_samples, render_scaling_query

MANIFEST_FILE, ALERTS_FILE = "scaledobject.yaml", "alerts.yaml"
EXPORT_FILES = (MANIFEST_FILE, ALERTS_FILE)


def build_exports(result: FleetResult, context: ExportContext) -> Exports:
    """Export the policy that `result` selected.

    The samples expire at the end of the next period, which gives the next run time to finish, or at the end of the
    horizon. The periods start at the end of the trace, so the samples of a stale trace have already expired.
    """
    start_s = resolve_data_time_s(result.horizon_start, context)
    elapsed_s = context.now_s - start_s if 0 <= context.now_s - start_s < result.horizon_s else 0.0
    expiry_s = start_s + min((elapsed_s // result.period_s + 2) * result.period_s, result.horizon_s)
    exports = Exports(samples=[_build_awake_sample(result, elapsed_s), build_expiry_sample("services", expiry_s)])
    instruction = "apply it with kubectl in the namespace of the Deployments, in place of their HPAs."
    if result.metrics.exported_policy == "plan":
        documents = []
        for pool in result.pools:
            labels = {"site": context.site_title, "pool": pool.service}
            rate = RateQuery(pool.target, labels, pool.scale, pool.rule.interval_s)
            documents.append(manifests.build_plan_scaler(pool, render_scaling_query(pool.rule, pool.autoscaler, rate)))
            exports.samples += iter_rule_samples(pool.rule, pool.service, start_s, expiry_s)
            exports.notes += [note for note in _iter_requirements(pool, rate) if note not in exports.notes]
        exports.risks.append(
            "Once the plan expires, the request rate and the autoscaler's settings decide the server count. While KEDA "
            "gets no request rate, all servers run. Neither is limited by the cap of the site."
        )
    else:
        documents = [manifests.build_reactive_scaler(pool) for pool in result.pools]
        instruction += " It has the autoscaler's settings, and needs pods that request all cores of their servers."
    alerts = manifests.render_yaml([manifests.build_alerting_rules(context.site_title)])
    exports.files += [
        ExportFile(ALERTS_FILE, alerts, "add it to Prometheus's rule_files, to be alerted when the plan expires."),
        ExportFile(MANIFEST_FILE, manifests.render_yaml(documents), instruction),
    ]
    return exports


def _build_awake_sample(result: FleetResult, elapsed_s: float) -> MetricSample:
    """The planned count `elapsed_s` into the horizon."""
    server_count = 0
    for _, rows in result.tables["plan.csv"].groupby("service"):
        ends_s = convert_to_seconds(rows["end"]) - convert_to_seconds(rows["start"]).iloc[0]
        server_count += int(rows["servers"].iloc[int((ends_s > elapsed_s).argmax())])
    return MetricSample("joulery_awake_servers", "Servers to keep awake.", {}, server_count)


def _iter_requirements(pool: PoolSetpoints, rate: RateQuery) -> Iterator[str]:
    """Yield what the ScaledObject of `pool` assumes about the cluster."""
    target = pool.target
    yield f"KEDA queries {target.prometheus}. Set prometheus if the cluster reaches it at another address."
    yield f"'{pool.service}' is the Deployment {target.deployment}. Set deployment if it has another name."
    if rate.counter and not target.request_counter:
        yield f"Record the request counter of '{pool.service}' as {rate.counter}, or set request_counter."
    if rate.is_smoothed:
        yield (
            f"The demand query of '{pool.service}' is not the rate of a counter, so the scaler may see a change later "
            "than it did in the simulation. Set request_counter."
        )
    if target.query and target.query.token_env:
        yield f"Create the TriggerAuthentication {manifests.AUTHENTICATION} with Prometheus's credentials."
