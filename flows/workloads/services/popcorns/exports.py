"""The servers to keep awake, as Prometheus samples."""

from flows.workloads.exports import (
    ExportContext,
    Exports,
    MetricSample,
    build_expiry_sample,
    convert_to_seconds,
    resolve_data_time_s,
)
from flows.workloads.services.popcorns.result import ServicesResult


def build_exports(result: ServicesResult, context: ExportContext) -> Exports:
    """Export the servers of the current period and the next.

    Including the next period lets its servers wake in time, and gives the next run time to finish. The periods start
    at the end of the trace, so the samples of a stale trace have already expired.
    """
    periods, awake = result.tables["plan.csv"], result.tables["awake.csv"]
    start_s = resolve_data_time_s(periods["start"].iloc[0], context)
    ends_s = (start_s + convert_to_seconds(periods["end"]) - convert_to_seconds(periods["start"])[0]).to_numpy()
    index = int((ends_s > context.now_s).argmax())  # 0 if the plan has ended
    exported = slice(index, index + 2)
    names = awake.loc[(awake["kind"] == "server") & awake["start"].isin(periods["start"][exported]), "name"].unique()
    return Exports(
        samples=[
            MetricSample("joulery_awake_servers", "Servers to keep awake.", {}, len(names)),
            *(
                MetricSample("joulery_server_awake", "1 for each server to keep awake.", {"server": name}, 1)
                for name in names
            ),
            build_expiry_sample("services", ends_s[exported][-1]),
        ]
    )
