"""The result of `[services]` on the paper's hardware, as data."""

from typing import Literal

import numpy as np

from flows.records import Record
from flows.workloads.base import WorkloadResult
from flows.workloads.validation_window import ENERGY_BASIS
from simcore.arrays import Floats

# The fractions of jobs that exceed the latencies in `PolicyProfile.latencies_s`.
TAIL_FRACTIONS = np.r_[np.linspace(1, 0.2, 17), np.geomspace(0.15, 1e-4, 24)]


class ServicesMetrics(Record):
    """The section's entries in summary.json.

    Attributes:
        hardware: The key `hardware`.
        energy_j: The plan's energy in the validation window, which is the integral of its power.
        energy_basis: What every energy of the section includes.
        saving: The fraction of the energy of `always-on` that the plan saved.
        jobs: The number of jobs in the validation window.
        missed: The number of them that missed their deadline under the plan.
        lower_bound_j: A lower bound on the energy of any policy.
        floor_w: The cluster's power with all hardware in its deepest sleep state.
        validation_start: The start of the validation window, formatted as in the tables.
        validation_s: Its length.
        chosen: The forecast model of each service.
        model_reused: Whether the forecast model is a saved one.
        periods: The number of periods in the validation window and the coming horizon.
        methods: The number of periods that each method solved.
        fallbacks: The number of periods with each fallback reason.
        worst_gap: The largest relative optimality gap, or None if a period has no bound.
        shortfalls: The exceeded limit, for each period whose P90 exceeds the cluster's capacity.
        tuned: The thresholds and sleep timers of each policy.
    """

    hardware: Literal["popcorns"] = "popcorns"
    energy_j: float
    energy_basis: str = ENERGY_BASIS
    saving: float
    jobs: int
    missed: int
    lower_bound_j: float
    floor_w: float
    validation_start: str | int | float
    validation_s: float
    chosen: dict[str, str]
    model_reused: bool
    periods: int
    methods: dict[str, int]
    fallbacks: dict[str, int]
    worst_gap: float | None
    shortfalls: list[str]
    tuned: dict[str, dict[str, int | float | tuple[float, ...]]]


class PolicyProfile(Record):
    """The distributions of one policy's simulation that no table holds.

    Attributes:
        latencies_s: The latency that each of `TAIL_FRACTIONS` of the jobs exceeded.
        rack_awake: The fraction of the time that each rack's servers were awake.
        switch_awake: The fraction of the time that each switch's line cards were awake.
    """

    latencies_s: Floats
    rack_awake: Floats
    switch_awake: Floats


class ServicesResult(WorkloadResult):
    """What `[services]` computed.

    Attributes:
        step_s: The step of the demand.
        horizon_s: The length of the planned horizon.
        server_count: The number of servers in the cluster.
        server_type_names: The hardware in energy.csv that is a server type.
        are_timers_tuned: Whether the sleep timers were tuned, instead of set by `timers`.
        profiles: The distributions of each policy that finished.
        overloaded: The reason for each policy that did not finish.
    """

    metrics: ServicesMetrics
    step_s: float
    horizon_s: float
    server_count: int
    server_type_names: list[str]
    are_timers_tuned: bool
    profiles: dict[str, PolicyProfile]
    overloaded: dict[str, str]
