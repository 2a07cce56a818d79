"""The power to reserve for the pools in a site with `[power]`, and their shortfall under a cap."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from flows.formatting import format_duration, format_number, format_power
from flows.workloads.base import BudgetPair, PowerReservation
from flows.workloads.reserve import SimulatedPower, assemble_reservation
from flows.workloads.services.fleet import pools
from flows.workloads.services.fleet.inputs import FleetInputs
from flows.workloads.services.fleet.planning import FleetPlan
from flows.workloads.services.fleet.result import FleetResult, LoadProfile
from flows.workloads.services.fleet.simulation import FleetSimulations
from simcore.arrays import Floats, Ints
from simcore.fleet.pool import Pool
from simcore.steps import StepPower

_RESERVE_UTILIZATION = 0.7  # the plan usually runs above this
_NOISE_SIGMAS = 3.0  # standard deviations of the number of busy cores


@dataclass(frozen=True)
class ClosedFormEstimator:
    """Estimates the site's power from its demand in closed form. Rates are slots x services."""

    inputs: FleetInputs

    @property
    def max_power_w(self) -> float:
        """The power with all cores busy."""
        return self.inputs.constant_w + sum(server.peak_w for pool in self.inputs.pools for server in pool.servers)

    def estimate_upper_counts(self, rates_per_s: Floats) -> list[Ints]:
        """Return the most servers of each pool to expect powered, including one that is booting or shutting down."""
        counts = []
        for pool, settings, rates in zip(self.inputs.pools, self.inputs.autoscalers, rates_per_s.T, strict=True):
            noisy_per_s = rates + _NOISE_SIGMAS * np.sqrt(rates / pool.work_s)
            utilization = min(settings.target_utilization, _RESERVE_UTILIZATION)
            counts.append(_count_servers(pool, noisy_per_s / utilization, extra_count=1))
        return counts

    def estimate_upper_w(self, rates_per_s: Floats) -> Floats:
        """Return the power of `estimate_upper_counts` with all cores busy, as they are while a backlog drains."""
        counts = zip(self.inputs.pools, self.estimate_upper_counts(rates_per_s), strict=True)
        pool_w = [pools.tabulate_power_w(pool, is_busy=True)[count] for pool, count in counts]
        return self.inputs.constant_w + np.sum(pool_w, axis=0)

    def estimate_mean_w(self, rates_per_s: Floats, is_baseline: bool) -> Floats:
        """Return the mean power at the autoscaler's target. The caller scales it to each policy's simulated energy."""
        pool_w = [
            pools.estimate_power_w(pool, _count_servers(pool, rates / settings.target_utilization), rates)
            for pool, settings, rates in zip(self.inputs.pools, self.inputs.autoscalers, rates_per_s.T, strict=True)
        ]
        return self.inputs.constant_w + np.sum(pool_w, axis=0)


def _count_servers(pool: Pool, capacity_per_s: Floats, extra_count: int = 0) -> Ints:
    counts = np.searchsorted(pools.tabulate_capacity_per_s(pool), capacity_per_s) + extra_count
    return counts.clip(pool.min_servers, len(pool.servers))


def build_reservation(inputs: FleetInputs, plan: FleetPlan, power: SimulatedPower) -> PowerReservation | None:
    """Return the reserve and the estimated power before the window, or None if the plan has no budget."""
    if not (plan.budget and plan.upper):
        return None
    reservation = assemble_reservation(
        inputs, plan.upper, ClosedFormEstimator(inputs), power, plan.budget.site.cap_window_s
    )
    return reservation.model_copy(update={"baseline_label": "the autoscaler"})


def build_load_profiles(inputs: FleetInputs, plan: FleetPlan, simulations: FleetSimulations) -> list[LoadProfile]:
    """Return the load in the validation window and at the upper forecast, or nothing if the plan has no budget."""
    if not plan.upper:
        return []
    rates_per_s = inputs.demand.filled[:, inputs.start_step :] / inputs.demand.step_s
    edges_s = np.arange(rates_per_s.shape[1] + 1, dtype=float) * inputs.demand.step_s
    outcomes, upper = simulations.list_outcomes(simulations.exported_policy), plan.upper.horizon
    return [
        LoadProfile(
            edges_s=edges_s,
            rates_per_s=rates_per_s,
            servers=np.array([outcome.commands.sample_servers(edges_s[:-1]) for outcome in outcomes]),
        ),
        LoadProfile(
            edges_s=np.r_[upper.times_s, upper.end_s],
            rates_per_s=upper.rates_per_s.T,
            servers=np.array(ClosedFormEstimator(inputs).estimate_upper_counts(upper.rates_per_s)),
        ),
    ]


def describe_shortfalls(result: FleetResult, available: BudgetPair) -> list[str]:
    """Describe the servers and requests that do not fit within the IT power that is `available` to the services."""
    labels = ("In the validation", "In the coming horizon, at the upper forecast")
    return [
        f"{label}, {shortfall}"
        for label, load, limit in zip(labels, result.load_profiles, available, strict=False)
        for shortfall in _describe_shortfall(result, load, limit)
    ]


def _describe_shortfall(result: FleetResult, load: LoadProfile, limit: StepPower) -> Iterator[str]:
    """Every pool gets the same fraction of the power that its servers draw at full load."""
    edges_s = np.union1d(load.edges_s, limit.times_s[limit.times_s < load.edges_s[-1]])
    slots, durations_s = np.searchsorted(load.edges_s, edges_s[:-1], side="right") - 1, np.diff(edges_s)
    rates_per_s, servers, limit_w = load.rates_per_s[:, slots], load.servers[:, slots], limit.sample_watts(edges_s[:-1])
    tables_w = [pools.tabulate_power_w(pool, is_busy=True) for pool in result.server_pools]
    off_w = result.constant_w + sum(table_w[0] for table_w in tables_w)
    needed_w = np.array([table_w[counts] - table_w[0] for table_w, counts in zip(tables_w, servers, strict=True)])
    fractions = np.clip((limit_w - off_w) / np.maximum(needed_w.sum(axis=0), 1e-9), 0, 1)
    allowed, unserved_per_s = np.zeros(len(slots), int), np.zeros(len(slots))
    for index, (pool, table_w) in enumerate(zip(result.server_pools, tables_w, strict=True)):
        counts = np.searchsorted(table_w - table_w[0], fractions * needed_w[index] + 1e-6, side="right") - 1
        counts = np.minimum(counts, servers[index])
        allowed += counts
        unserved_per_s += (rates_per_s[index] - pools.tabulate_capacity_per_s(pool)[counts]).clip(0)
    missing = servers.sum(axis=0) - allowed
    if not missing.any():
        return
    worst = np.lexsort((missing, unserved_per_s))[-1]
    server_text = (
        f"the cap is too low for the services for {format_duration(durations_s[missing > 0].sum())}. At worst it "
        f"leaves them {format_power(limit_w[worst])}, which powers {allowed[worst]:,} of the "
        f"{allowed[worst] + missing[worst]:,} servers that they need at full load: a shortfall of {missing[worst]:,}."
    )
    if unserved_per_s.any():
        yield (
            f"{server_text} {format_number(unserved_per_s[worst])} of {format_number(rates_per_s[:, worst].sum())} "
            f"requests a second then exceed their capacity, and {unserved_per_s @ durations_s:,.0f} requests in total."
        )
    else:
        yield f"{server_text} They can serve every request, but without the spare capacity that latency requires."
