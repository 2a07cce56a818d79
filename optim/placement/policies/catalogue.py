"""The built-in policies by name, and their settings."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from optim.placement.policies import state
from optim.placement.policies.cns_bounds import prepare_cns
from optim.placement.policies.drive import run_engine
from simcore.hardware import Timers
from simcore.jit import allocate_record, bind_signature
from simcore.services.simulation import Driver, Policy
from simcore.system import System

# name -> placer, router
BUILT_IN_POLICIES = {
    "plan": (state.PLAN, state.PLANNED),
    "cns": (state.CNS, state.LIGHTEST),
    "random-sp": (state.RANDOM, state.SHORTEST),
    "random-et": (state.RANDOM, state.ELASTIC),
    "wasp-sp": (state.WASP, state.SHORTEST),
    "wasp-et": (state.WASP, state.ELASTIC),
    "always-on": (state.RANDOM, state.SHORTEST),
}
PUBLISHED_POLICIES = ("cns", "random-sp", "random-et", "wasp-sp", "wasp-et")


@dataclass(frozen=True)
class PolicySettings:
    """The tunable settings of a policy.

    Attributes:
        timers: The idle timeouts of the sleep states.
        max_tasks_per_core: The load at which CNS and WASP count a server as full.
        queue_delay_fraction: The fraction of a job's slack that one queue may consume. For `plan`'s placer, it is a
            fraction of the deadline.
        wake_latency_fraction: Under `plan`, ready hardware may use any sleep state that it can enter and leave within
            this fraction of the slack.
    """

    timers: Timers
    max_tasks_per_core: float = 1.0
    queue_delay_fraction: float = 0.1
    wake_latency_fraction: float = 0.1


def compute_min_slack_s(system: System) -> float:
    """Return the minimum slack of any service's job."""
    return float(min(map(system.compute_slack_s, range(len(system.services)))))


def create_published_policy(name: str, system: System, settings: PolicySettings, seed: int) -> Policy:
    """Create a built-in policy that needs no plan.

    Args:
        name: A key of `BUILT_IN_POLICIES` other than "plan".
        system: The cluster and its services.
        settings: The policy's thresholds.
        seed: The seed of its random choices.
    """

    def create_driver(memory: Any) -> Driver:
        dispatchers = create_dispatcher(memory, system, *BUILT_IN_POLICIES[name], settings, seed)
        return partial(bind_signature(run_engine, memory, dispatchers, 0.0), memory, dispatchers)

    return create_driver


def create_dispatcher(
    memory: Any, system: System, placer: int, router: int, settings: PolicySettings, seed: int
) -> Any:
    """Allocate and initialize a `state.Dispatcher` for the engine in `memory`, as an array of length one."""
    dispatchers = allocate_record(state.Dispatcher)
    dispatcher = dispatchers[0]
    dispatcher["placer"], dispatcher["router"] = placer, router
    dispatcher["max_tasks_per_core"], dispatcher["queue_delay_fraction"] = (
        settings.max_tasks_per_core,
        settings.queue_delay_fraction,
    )
    dispatcher["seed"] = np.random.default_rng(seed).integers(1 << 62, size=2)[1]  # the engine takes the first
    for pool, mask in zip(dispatcher["pools"], system.pools, strict=False):
        pool["size"], pool["active_count"] = mask.sum(), 1
        pool["servers"][: mask.sum()] = np.flatnonzero(mask)
    if placer == state.CNS:
        prepare_cns(dispatcher, memory[0], system.cluster)
    return dispatchers
