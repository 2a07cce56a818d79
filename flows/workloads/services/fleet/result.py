"""The result of `[services]` on commodity hardware, as data."""

from typing import Literal

from flows.records import Record
from flows.workloads.base import WorkloadResult
from flows.workloads.services.fleet.scale_target import ScaleTarget
from flows.workloads.validation_window import ENERGY_BASIS
from optim.fleet.autoscaler import AutoscalerSettings
from optim.fleet.rule import ScalingRule
from simcore.arrays import Floats, Ints
from simcore.fleet.pool import Pool

ExportedPolicy = Literal["plan", "autoscaler"]


class FleetMetrics(Record):
    """The section's entries in summary.json. Energy, latency and counts are those of `exported_policy`.

    Attributes:
        hardware: The key `hardware`.
        exported_policy: `plan`, or `autoscaler` if the plan does not beat it.
        energy_j: The energy in the validation window, which is the integral of the section's power.
        energy_basis: What every energy of the section includes.
        saving: The fraction of the energy of `autoscaler` that was saved.
        jobs: The number of jobs in the validation window.
        missed: The number of them that missed their deadline.
        p99_latency_s: Their 99th percentile latency.
        p99_objective_s: The latency objective of each service.
        spare_servers: The mean number of powered servers minus the mean number of busy ones.
        floor_w: The power with all servers off.
        validation_start: The start of the validation window, formatted as in the tables.
        validation_s: Its length.
        chosen: The forecast model of each service.
        model_reused: Whether the forecast model is a saved one.
        tuned: The settings of `autoscaler-tuned` for each service, if it ran.
    """

    hardware: Literal["commodity"] = "commodity"
    exported_policy: ExportedPolicy
    energy_j: float
    energy_basis: str = ENERGY_BASIS
    saving: float
    jobs: int
    missed: int
    p99_latency_s: float
    p99_objective_s: dict[str, float]
    spare_servers: float
    floor_w: float
    validation_start: str | int | float
    validation_s: float
    chosen: dict[str, str]
    model_reused: bool
    tuned: dict[str, dict[str, float]]


class PoolSetpoints(Record):
    """What the exports need to scale the pool of one service.

    Attributes:
        service: The name of the service.
        rule: The scaling rule that was simulated as `plan`.
        autoscaler: The settings that were simulated as `autoscaler`.
        min_servers: The minimum server count.
        max_servers: The number of servers in the pool.
        scale: The jobs for each request of the trace.
        target: Its Deployment, and the source of its live request rate.
    """

    service: str
    rule: ScalingRule
    autoscaler: AutoscalerSettings
    min_servers: int
    max_servers: int
    scale: float
    target: ScaleTarget


class LoadProfile(Record):
    """The demand and the servers that it needs in consecutive time slots, both as services x slots.

    Attributes:
        edges_s: The start of each slot from 0, and the end of the last.
        rates_per_s: The jobs per second.
        servers: The server counts.
    """

    edges_s: Floats
    rates_per_s: Floats
    servers: Ints


class FleetResult(WorkloadResult):
    """What `[services]` computed on commodity hardware.

    Attributes:
        pools: The setpoints of each service.
        step_s: The step of the demand.
        horizon_s: The length of the planned horizon.
        period_s: The interval between two plans.
        horizon_start: The end of the trace, formatted as in the tables.
        server_count: The number of servers in the cluster.
        constant_w: The power of all hardware outside the pools.
        server_pools: The servers of each service, in a site with `[power]`.
        load_profiles: The load in the validation window and in the coming horizon, in a site with `[power]`.
    """

    metrics: FleetMetrics
    pools: list[PoolSetpoints]
    step_s: float
    horizon_s: float
    period_s: float
    horizon_start: str | int | float
    server_count: int
    constant_w: float
    server_pools: list[Pool]
    load_profiles: list[LoadProfile]
