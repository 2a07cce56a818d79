"""Simulates each pool under every policy, and selects the policy to export."""

from typing import NamedTuple

from flows import progress
from flows.errors import wrap_setting_errors
from flows.workloads.services.fleet.inputs import FleetInputs
from flows.workloads.services.fleet.objective import Objective, describe_violation
from flows.workloads.services.fleet.planning import FleetPlan, derive_seed, fit_scaler, select_scaler_inputs
from flows.workloads.services.fleet.result import ExportedPolicy
from optim.fleet.autoscaler import AutoscalerSettings, count_initial_servers, simulate_autoscaler
from optim.fleet.autoscaler_tuning import AutoscalerSweep, sweep_autoscaler
from optim.fleet.custom import UserScaler
from optim.fleet.scaler import CURVE_MARGINS
from optim.result import PolicyError
from simcore.arrivals import Workload
from simcore.fleet.control import Commands
from simcore.fleet.outcome import PoolOutcome
from simcore.fleet.pool import Pool
from simcore.fleet.simulation import presample_arrivals, simulate_pool

_PROGRESS_STEP = "Tuning and simulating policies"


class PoolSimulations(NamedTuple):
    """The simulations of one pool, all on the same arrivals.

    Attributes:
        outcomes: The outcome of each policy. Those of `plan` and `autoscaler` have their exact power.
        objective: What a policy must achieve.
        plan_curve: The plan's outcome by the factor on its spare capacity.
        sweep: The outcome of each setting of the autoscaler that was tried.
        tuned_settings: The settings of `autoscaler-tuned`.
    """

    outcomes: dict[str, PoolOutcome]
    objective: Objective
    plan_curve: dict[float, PoolOutcome]
    sweep: AutoscalerSweep
    tuned_settings: AutoscalerSettings


class FleetSimulations(NamedTuple):
    """The simulations of all pools.

    Attributes:
        pools: The simulations by service.
        violations: How the exported policy misses the objective.
    """

    pools: dict[str, PoolSimulations]
    violations: list[str]

    def list_outcomes(self, policy: str) -> list[PoolOutcome]:
        """Return the outcome of `policy` in each pool."""
        return [pool.outcomes[policy] for pool in self.pools.values()]

    def compute_server_energy_j(self, policy: str) -> float:
        """Return the energy of all pools under `policy`."""
        return sum(outcome.energy_j for outcome in self.list_outcomes(policy))

    def meets_objective(self, policy: str) -> bool:
        """Return whether `policy` meets the objective of every service."""
        return all(pool.objective.is_met_by(pool.outcomes[policy]) for pool in self.pools.values())

    @property
    def exported_policy(self) -> ExportedPolicy:
        """`autoscaler` if it meets the objective and the plan fails or uses more energy, and `plan` otherwise."""
        uses_more_energy = self.compute_server_energy_j("plan") > self.compute_server_energy_j("autoscaler")
        is_worse = uses_more_energy or not self.meets_objective("plan")
        return "autoscaler" if is_worse and self.meets_objective("autoscaler") else "plan"


def simulate_policies(inputs: FleetInputs, plan: FleetPlan, seed: int) -> FleetSimulations:
    """Simulate the validation window. If the exported policy misses an objective, search for settings that meet it."""
    pools = {
        name: _simulate_service(inputs, plan, service, derive_seed(seed, service))
        for service, name in enumerate(inputs.demand.values)
    }
    simulations = FleetSimulations(pools, [])
    violations = [
        _diagnose_service(inputs, plan, service, pool, seed)
        for service, pool in enumerate(pools.values())
        if not pool.objective.is_met_by(pool.outcomes[simulations.exported_policy])
    ]
    progress.report_progress(_PROGRESS_STEP, 1)
    return FleetSimulations(pools, violations)


def _simulate_service(inputs: FleetInputs, plan: FleetPlan, service: int, seed: int) -> PoolSimulations:
    def report_progress(fraction: float) -> None:
        progress.report_progress(_PROGRESS_STEP, service + fraction, len(inputs.pools))

    report_progress(0)
    pool, workload = inputs.pools[service], presample_arrivals(inputs.workloads[service], seed)
    window_s = plan.budget.site.cap_window_s if plan.budget else 0.0
    user_outcomes = _simulate_user_policies(inputs, plan, service, workload, seed)  # first, so that they fail early
    always_on = simulate_pool(pool, workload, Commands.constant(len(pool.servers)), seed)
    objective = Objective(inputs.entries[service].p99_latency, always_on)
    planned = simulate_pool(pool, workload, plan.pools[service].commands, seed, meter=True, window_s=window_s)
    reactive = simulate_autoscaler(pool, workload, inputs.autoscalers[service], seed, meter=True, window_s=window_s)
    plan_curve = {1.0: planned}
    for index, margin in enumerate(CURVE_MARGINS):
        report_progress(0.1 + 0.2 * index / len(CURVE_MARGINS))
        if margin not in plan_curve:
            plan_curve[margin] = simulate_pool(pool, workload, plan.scalers[service].plan(margin).commands, seed)
    report_progress(0.3)
    sweep = sweep_autoscaler(pool, workload, objective.p99_s, seed, base=inputs.autoscalers[service])
    best = next(filter(objective.is_met_by, sweep.points), sweep.best)  # the sweep itself ignores deadlines
    tuned = simulate_autoscaler(pool, workload, best.settings, seed)
    outcomes = {"plan": planned, "autoscaler": reactive, "autoscaler-tuned": tuned, "always-on": always_on}
    return PoolSimulations(outcomes | user_outcomes, objective, dict(sorted(plan_curve.items())), sweep, best.settings)


def _simulate_user_policies(
    inputs: FleetInputs, plan: FleetPlan, service: int, workload: Workload, seed: int
) -> dict[str, PoolOutcome]:
    """Each policy starts with the same servers as `autoscaler`."""
    pool, service_name = inputs.pools[service], inputs.system.services[service].name
    history, forecasts = select_scaler_inputs(inputs, plan.forecast, service)
    initial_servers = count_initial_servers(pool, workload, inputs.autoscalers[service])
    outcomes = {}
    for name, policy in inputs.user_policies.items():
        scaler = UserScaler(policy, service_name, pool, workload, seed, history, forecasts, initial_servers)
        with wrap_setting_errors(f"user_policies.{name}", PolicyError):
            outcomes[name] = simulate_pool(pool, workload, scaler, seed)
    return outcomes


def _diagnose_service(
    inputs: FleetInputs, plan: FleetPlan, service: int, simulations: PoolSimulations, seed: int
) -> str:
    pool_seed = derive_seed(seed, service)
    workload = presample_arrivals(inputs.workloads[service], pool_seed)

    def simulate_plan(pool: Pool, p99_latency_s: float | None) -> PoolOutcome:
        commands = fit_scaler(inputs, plan.forecast, service, pool, p99_latency_s, seed).plan().commands
        return simulate_pool(pool, workload, commands, pool_seed)

    name, outcome = inputs.system.services[service].name, simulations.outcomes["plan"]
    return describe_violation(name, inputs.pools[service], simulations.objective, outcome, simulate_plan)
