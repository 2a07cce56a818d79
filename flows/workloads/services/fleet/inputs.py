"""The inputs of `[services]` on commodity hardware."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from flows.errors import SettingError
from flows.formatting import format_number
from flows.workloads.services.config import FLEET_POLICIES, ServicesSettings
from flows.workloads.services.fleet import pools
from flows.workloads.services.fleet.scale_target import ScaleTarget, build_scale_targets
from flows.workloads.services.inputs import ServicesInputs, Traces, load_common_inputs
from flows.workloads.services.user_policies import load_user_policies
from flows.workloads.upper_demand import compute_trailing_mean
from optim.fleet import ScalingPolicy
from optim.fleet.autoscaler import AutoscalerSettings
from simcore.arrivals import Workload
from simcore.fleet.pool import Pool

MAX_FORECAST_STEPS = 5_000_000  # periods * horizon * services
_MIN_WARM_UP_S = 600.0
_PEAK_AVERAGING_S = 60.0


@dataclass(frozen=True)
class FleetInputs(ServicesInputs):
    """The validated scaling problem.

    Attributes:
        pools: The servers of each service. No two pools share a server.
        network_w: The constant power of the switches.
        unassigned_w: The constant power of the servers that are in no pool, and are therefore off.
        targets: What the exports scale for each service.
        user_policies: The user's scaling policies, by name.
    """

    pools: list[Pool]
    network_w: float
    unassigned_w: float
    targets: dict[str, ScaleTarget]
    user_policies: Mapping[str, ScalingPolicy]

    @property
    def policy_names(self) -> tuple[str, ...]:
        """The built-in policies, and then the user's."""
        return (*FLEET_POLICIES, *self.user_policies)

    @property
    def constant_w(self) -> float:
        """The power of all hardware outside the pools."""
        return self.network_w + self.unassigned_w

    @property
    def validation_s(self) -> float:
        """The length of the validation window."""
        return (self.demand.step_count - self.start_step) * self.demand.step_s

    @property
    def autoscalers(self) -> list[AutoscalerSettings]:
        """The settings of the policy `autoscaler` for each service."""
        return [
            AutoscalerSettings(target_utilization=keys.target_utilization, scale_down_delay_s=keys.scale_down_delay)
            for keys in (entry.autoscaler for entry in self.entries)
        ]

    @cached_property
    def workloads(self) -> list[Workload]:
        """The arrivals of each service in the validation window, after a warm-up that outlasts a boot."""
        warm_up_s = max(_MIN_WARM_UP_S, 2 * max(pool.boot_s for pool in self.pools), 6 * max(self.job_durations_s))
        combined = self.demand.build_workload(self.start_step, warm_up_s=warm_up_s)
        return [
            Workload(counts[None], combined.step_s, combined.warm_up, [times_s])
            for counts, times_s in zip(combined.counts, combined.times_s, strict=True)
        ]


def load_inputs(config: ServicesSettings, traces: Traces) -> FleetInputs:
    """Build a pool for each service, sized by its peak work before the validation window.

    Raises:
        InputError: If the hardware is invalid, or the demand exceeds a limit or the capacity of a pool.
    """
    common = load_common_inputs(config, traces)
    system, demand = common.system, common.demand
    averaging_steps = max(round(_PEAK_AVERAGING_S / demand.step_s), 1)
    peaks = [compute_trailing_mean(counts, averaging_steps).max() for counts in demand.filled[:, : common.start_step]]
    min_servers = [entry.min_servers for entry in common.entries]
    owners = pools.assign_servers(system, np.array(peaks) / demand.step_s, min_servers)
    service_pools = [pools.build_pool(system, service, owners, count) for service, count in enumerate(min_servers)]
    network_w = pools.compute_network_power_w(system.cluster)
    unassigned_w = sum(
        system.cluster.server_types[index].floor_w for index in np.flatnonzero(owners == pools.UNASSIGNED)
    )
    idle_w = sum(float(pools.tabulate_power_w(pool, is_busy=False)[pool.min_servers]) for pool in service_pools)
    common = replace(
        common, floor_w=network_w + unassigned_w + idle_w, notes=[*common.notes, *_build_pin_notes(common)]
    )
    inputs = FleetInputs(
        **common.get_fields(),
        pools=service_pools,
        network_w=network_w,
        unassigned_w=unassigned_w,
        targets=build_scale_targets(config.list_services(), traces.entry_indices),
        user_policies=load_user_policies(config),
    )
    _check_load(inputs)
    return inputs


def _build_pin_notes(inputs: ServicesInputs) -> Iterator[str]:
    for index, service in enumerate(inputs.system.services):
        masks = [inputs.system.get_allowed_servers(index, role) for role in service.job.roles]
        if any((mask != masks[0]).any() for mask in masks):
            count = pools.build_eligibility_mask(inputs.system, index).sum()
            yield (
                f"The roles of {service.name} have different pins, but share one pool, for which {count:,} servers "
                'are eligible. hardware = "popcorns" places each role separately.'
            )


def _check_load(inputs: FleetInputs) -> None:
    counts = inputs.demand.filled[:, inputs.start_step :]
    if (step_count := counts.size / inputs.period_steps * inputs.settings.horizon) > MAX_FORECAST_STEPS:
        raise SettingError(
            f"the run would forecast {step_count:,.0f} steps; the limit is {MAX_FORECAST_STEPS:,}. Raise period, or "
            "lower horizon or validate_last."
        )
    means_per_s = counts.mean(axis=1) / inputs.demand.step_s
    for name, pool, mean_per_s in zip(inputs.demand.values, inputs.pools, means_per_s, strict=True):
        for resource, capacity_per_s in [
            ("cores", pools.tabulate_capacity_per_s(pool)[-1]),
            ("links", pools.tabulate_link_capacity_per_s(pool)[-1]),
        ]:
            if mean_per_s >= capacity_per_s:
                raise SettingError(
                    f"on average, {name} has {format_number(mean_per_s)} jobs a second, but the {resource} of its "
                    f"{len(pool.servers):,} servers can carry {format_number(capacity_per_s)}. Lower scale, or add "
                    "hardware."
                )
