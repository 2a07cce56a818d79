"""One tiny run of every compiled engine and kernel. As a script, it pickles their results to the given path."""

import pickle
import sys
from pathlib import Path

import numpy as np
from service_systems import build_poisson_workload, build_simulation, build_system

from forecast.models.boosting import NODE_DTYPE, Boosting
from optim import attribution, caps, control, ddc, workflow
from optim.control.simulation import simulate_deferral
from optim.cost_signal import CostSignal
from optim.ddc.heuristic import run_ant_colony
from optim.placement.policies.catalogue import BUILT_IN_POLICIES, PolicySettings
from optim.placement.policies.custom import create_user_policy
from optim.site import rolling_scenarios
from optim.workflow.bound import compute_lower_bound_s
from optim.workflow.search import improve_schedule
from simcore import facility
from simcore.arrivals import Workload
from simcore.ddc.center import Center
from simcore.ddc.profile import Profile
from simcore.fleet.control import Commands
from simcore.fleet.pool import Pool
from simcore.fleet.simulation import simulate_pool
from simcore.hardware import ALWAYS_ON, ServerType, SleepState
from simcore.jobs import Job, Role
from simcore.services.simulation import Simulation
from simcore.steps import StepPower

CURVE = caps.Levels([100, 150, 200], [100, 150, 200], [2, 1.25, 1])


def run_services():
    system, results = build_system(), {}
    for policy in BUILT_IN_POLICIES:
        outcome = build_simulation(system, build_poisson_workload(2, 4), policy).run_to_completion(samples=2)
        results[policy] = [outcome.energy_j, outcome.latencies.mean_s]
    policy = create_user_policy(lambda job, view: range(len(job.tasks)), system, PolicySettings(ALWAYS_ON), 0)
    outcome = Simulation(system, build_poisson_workload(2, 4), ALWAYS_ON, policy).run_to_completion(samples=2)
    return results | {"user policy": outcome.energy_j}


def run_fleet():
    server = ServerType(
        cores=2, idle_w=100, peak_w=300, sleep=(SleepState(name="off", power_w=10, enter_s=3, wake_s=8),)
    )
    pool = Pool(servers=(server,) * 3, job=Job(roles={"web": Role(run_s=2)}, exponential=True))
    outcome = simulate_pool(pool, Workload(np.full((1, 40), 2), 1.0), Commands([0, 5, 30], [1, 3, 2]), 0, meter=True)
    return {"pool": [outcome.energy_j, outcome.p99_s, *outcome.power.watts]}


def build_batch_scenario():
    rng = np.random.default_rng(0)
    jobs = caps.Jobs(np.arange(12) * 20, rng.uniform(50, 200, 12), 300, rng.integers(1, 4, 12))
    node_type = caps.NodeType(4, 20, sleep_w=2, sleep_after_s=30, boot_s=5, boot_w=30)
    return caps.Scenario([node_type], [CURVE], jobs, StepPower([0, 200, 400], [700, 350, 700]))


def start_capped_jobs(queue):
    for job in queue.running:
        queue.set_cap(job, 100)
    for job in queue.waiting:
        queue.start(job, 150)


def run_batch():
    results = {}
    for name, policy in [*zip(caps.POLICIES, caps.POLICIES, strict=True), ("user policy", start_capped_jobs)]:
        outcome = caps.replay(build_batch_scenario(), policy, caps.Tuning(solves=3)).outcome
        results[name] = [*outcome.start_s, *outcome.job_energy_j]
    return results


def run_control():
    signal = CostSignal(np.zeros(1), 300.0, np.array([[3.0, 1.0, 1.0, 2.0]]))
    settings = control.ControlSettings(interval_s=30, max_delay_s=600)
    outcome = simulate_deferral(build_batch_scenario(), signal, settings).outcome
    jobs = [control.Job(name, "pending", "node", 1, control.JobCurve(*CURVE), 0, 600) for name in "abc"]
    decisions = control.decide(control.Snapshot(10, jobs, {"node": 4}, StepPower([0, 300], [500, 250]), 800))
    return {
        "closed loop": [*outcome.start_s, *outcome.job_energy_j],
        "decide": [(decision.licence_w, decision.priority) for decision in decisions.jobs.values()],
    }


def run_ddc():
    class RecordingPlanner(ddc.Planner):
        def solve(self, problem):
            problems.append(problem)
            return super().solve(problem)

    watts = {"busy": 10, "idle": 4, "asleep": 1}
    center = Center(
        Profile(
            network={"switches": {"c": "cpu", "m": "ram"}, "links": [["c", "m"]], "gbps": 8, "packet_s": 1e-6},
            pool_types={
                "cpu": {"kind": "compute", "size": 8, "ghz": 1, "watts": watts},
                "ram": {"kind": "memory", "size": 9, "watts": watts},
            },
            micro_services={"work": {"clocks": 1e7}},
            services={
                "only": {"chain": ["work"], "limit_s": 0.05, "standard_per_s": 10, "standard_packets_per_s": 1e5}
            },
        )
    )
    problems, results, workload = [], {}, Workload(np.array([[5, 5, 120, 120] + [2] * 30]), 1.0)
    for policy in ddc.POLICIES:
        replay = RecordingPlanner(center, release_after_s=1).replay(
            policy, workload, ddc.Outlook.steady([10]), np.ones((1, 1))
        )
        results[policy] = [*replay.outcome.latency_s.ravel(), *np.ravel(list(replay.workers.values()))]
    return results | {"ant colony": run_ant_colony(problems[-1])}


def run_workflow():
    graph = workflow.Workflow("abcdef", [4, 7, 3, 5, 6, 2], [(0, 2, 1e6), (1, 2, 1e6), (2, 5, 0)])
    vm_types = [workflow.VmType(watts=100, count=3)]
    problem = workflow.Problem(graph, vm_types, StepPower([0, 6, 11], [300, 100, 200]), 1e6)
    initial = workflow.heft(problem)
    improved = improve_schedule(problem, initial, 0.0, 2e4, np.inf, 0, lambda fraction: None)
    return {
        "heft": initial.start_s,
        "fcfs": workflow.fcfs(problem).start_s,
        "search": improved.schedule.start_s,
        "bound": compute_lower_bound_s(problem, 1e4),
    }


def run_facility():
    load = StepPower([0, 100, 200], [50, 120, 30])
    site = facility.Site(load, 300, cap=StepPower.constant(100), battery=facility.Battery(5e3, 40))
    replay = facility.replay_setpoints(site, facility.Setpoints([0, 150], [30, -40]))
    storage, load_w = rolling_scenarios.Storage(10.0, 5.0, 20.0, 0.9, 0.1), np.array([[50.0, 70, 70, 50]])
    price = np.array([1.0, 3, 2, 1])
    return {
        "replay": [*replay.grid_w, *replay.stored_j],
        "best peaks": rolling_scenarios.compute_best_peaks(storage, load_w, price, 5.0, 0.0),
        "costs": rolling_scenarios.compute_energy_costs(storage, load_w, price, np.array([[68.0]])),
        "lowest peaks": rolling_scenarios.compute_lowest_peaks(storage, load_w),
        "reserves": rolling_scenarios.compute_reserves(storage, 66 - load_w, np.ones(4)),
    }


def run_attribution():
    meter = attribution.Meter.from_readings(range(12), [5, 15, 16, 14, 45, 47, 44, 46, 35, 36, 34, 5])
    problem = attribution.Problem(meter, attribution.Processes(["a", "b"], [1, 4], [8, 11]), static_w=5, lag_s=0)
    return {"frontier": attribution.attribute(problem, "frontier").processes.energy_j}


def run_forecast():
    nodes = np.array([(0, 1, 2, False, 0.5, 0), (0, 0, 0, True, 0, -1), (0, 0, 0, True, 0, 2)], NODE_DTYPE)
    model = Boosting(nodes, np.array([0]), np.array([0]), np.array([10.0]))
    return {"trees": model.evaluate_trees(np.array([[0.0], [1.0]]))}


CASES = {
    "services": run_services,
    "fleet": run_fleet,
    "batch": run_batch,
    "control": run_control,
    "ddc": run_ddc,
    "workflow": run_workflow,
    "facility": run_facility,
    "attribution": run_attribution,
    "forecast": run_forecast,
}

if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps({name: run_case() for name, run_case in CASES.items()}))
