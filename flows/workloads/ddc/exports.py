"""The replicas to hold, as Prometheus samples."""

from flows.workloads.ddc.result import DdcResult
from flows.workloads.exports import ExportContext, Exports, MetricSample, build_expiry_sample, resolve_data_time_s


def build_exports(result: DdcResult, context: ExportContext) -> Exports:
    """Export each step's maximum number of workers from now to the end of the plan.

    The plan changes within seconds, which a textfile cannot follow. It starts at the end of the trace, so the samples
    of a stale trace have already expired.
    """
    plan, now_s = result.tables["plan.csv"], context.now_s
    start_s = resolve_data_time_s(result.tables["forecast.csv"]["time"].iloc[0], context)
    end_s = start_s + result.metrics.plan_s
    if start_s < now_s < end_s:
        plan = plan[plan["time_s"] >= plan["time_s"][plan["time_s"] <= now_s - start_s].max()]
    keys = ["service", "step", "micro_service"]
    samples = [
        MetricSample(
            "joulery_replicas", "Workers to hold for a step of a service.", dict(zip(keys, labels, strict=True)), count
        )
        for *labels, count in plan.groupby(keys, as_index=False, sort=False)["workers"].max().itertuples(index=False)
    ]
    return Exports(samples=[*samples, build_expiry_sample("ddc", end_s)])
