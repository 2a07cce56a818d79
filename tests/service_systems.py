"""Small systems and synthetic workloads shared by the tests of the services simulator."""

import numpy as np

from flows.settings import profile
from optim.placement.planner import Planner
from optim.placement.policies.catalogue import PolicySettings, create_published_policy
from optim.placement.policies.planned import create_planned_policy
from optim.placement.policies.tuning import create_initial_settings
from optim.placement.problem import Problem, Resources
from simcore.arrivals import Workload, synthetic_counts
from simcore.cluster import Cluster
from simcore.hardware import ServerType, SwitchType
from simcore.jobs import Job
from simcore.services.simulation import Simulation
from simcore.system import Service, System
from simcore.topology import build_fat_tree

PAPER = profile("popcorns")
SERVER = ServerType(**PAPER["server_types"]["server"])
SWITCHES = {name: SwitchType(**values) for name, values in PAPER["switch_types"].items()}
JOBS = {name: Job(**values) for name, values in profile("jobs").items()}


def build_system(job="web-service", graph=None, pins=None, servers=None):
    """Return a system with a service for each job in `job`: a `Job`, a built-in job's name, or a list of either."""
    cluster = Cluster(graph or build_fat_tree(4), servers or {"server": SERVER}, SWITCHES)
    jobs = [JOBS.get(item) if isinstance(item, str) else item for item in (job if isinstance(job, list) else [job])]
    return System(cluster, [Service(f"s{index}", item, pins or {}) for index, item in enumerate(jobs)])


def build_poisson_workload(rates, seconds, seed=0, warm_up=0):
    """Return Poisson arrivals in 1 s steps, with a service for each of `rates` (jobs per second)."""
    rates = np.atleast_1d(rates)
    counts = [synthetic_counts(rate, seconds + warm_up, 1.0, [seed, index]) for index, rate in enumerate(rates)]
    return Workload(np.array(counts), 1.0, warm_up)


def build_timed_workload(*times_s, end_s):
    """Return a single-service workload with one arrival at each of `times_s`."""
    counts = np.bincount(np.array(times_s).astype(int), minlength=end_s)
    return Workload(counts[None], 1.0, 0, [np.array(times_s, float)])


def build_simulation(site, workload, name, settings: PolicySettings | None = None, seed=0, planned_per_s=None):
    """Return a simulation under the built-in policy `name`. For "plan", one heuristic placement is repeated."""
    settings = settings or create_initial_settings(site)
    if name == "plan":
        resources = Resources(site)
        rates = planned_per_s or tuple(workload.counts.mean(axis=1))
        placement = Planner(resources, time_limit_s=0).solve(Problem(resources, rates, 60.0)).solution
        starts_s = np.arange(workload.start_s, workload.end_s, 7.0)
        policy = create_planned_policy(resources, [(start_s, placement) for start_s in starts_s], settings, seed)
    else:
        policy = create_published_policy(name, site, settings, seed)
    return Simulation(site, workload, settings.timers, policy, seed)
