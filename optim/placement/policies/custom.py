"""User-defined placers: Python functions that drive the same engine as the built-in policies."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optim.placement.policies import state
from optim.placement.policies.catalogue import PolicySettings, create_dispatcher
from optim.placement.policies.drive import launch_on_servers, read_sleep_states, run_engine
from optim.result import PolicyError
from simcore.arrays import Ints
from simcore.jit import NONE, bind_signature
from simcore.jobs import MAX_TASKS
from simcore.services.simulation import Driver, Policy
from simcore.system import System


class TaskView(NamedTuple):
    """One task of an arriving job, as a user-defined policy receives it.

    Attributes:
        role: The role's name.
        run_s: The nominal run time. No policy receives the actual run time.
        parents: The indices in `JobView.tasks` of the tasks that send it input.
        servers: The servers on which it may run.
    """

    role: str
    run_s: float
    parents: tuple[int, ...]
    servers: Ints


class JobView(NamedTuple):
    """An arriving job, as a user-defined policy receives it.

    Attributes:
        service: The service's name.
        tasks: The tasks, in topological order.
        spread: Whether a task must run on a different server from each of its parents.
        slack_s: The total time that the job may wait without missing its deadline.
    """

    service: str
    tasks: tuple[TaskView, ...]
    spread: bool
    slack_s: float


class SiteView:
    """A live view of the servers for a user-defined policy. The arrays are read-only and indexed by server.

    Attributes:
        rack: The rack index.
        cores: The core count.
        speed: The relative speed of a core.
        tasks: The number of assigned, unfinished tasks.
        work_s: The total nominal run time of those tasks.
        sending_bytes: The data that they have yet to send.
        receiving_bytes: The data that they have yet to receive.
        random: A seeded random number generator.
        state: A dictionary for the policy's own use, empty at the start of each simulation.
    """

    def __init__(self, memory: Any, seed: int) -> None:
        self._memory, self._now_s = memory, memory["now_s"]
        self._read_states = bind_signature(read_sleep_states, memory, np.empty(0, np.int64))
        servers = memory[0]["servers"][: memory[0]["server_count"]]
        servers.flags.writeable = False
        self.rack, self.cores, self.speed = servers["rack"], servers["cores"], servers["speed"]
        self.tasks, self.work_s = servers["tasks"], servers["work_s"]
        self.sending_bytes, self.receiving_bytes = servers["sending_bytes"], servers["receiving_bytes"]
        self.random = random.Random(seed)
        self.state: dict[Any, Any] = {}

    @property
    def now_s(self) -> float:
        """The simulation time."""
        return float(self._now_s[0])

    def sleep_states(self) -> Ints:
        """Return each server's sleep state: 0 if it is awake, and otherwise the state's number from 1."""
        states = np.empty(len(self.rack), np.int64)
        self._read_states(self._memory, states)
        return states


type Placer = Callable[[JobView, SiteView], Sequence[int]]
"""A function that returns a server index for each task of a job."""


def create_user_policy(placer: Placer, system: System, settings: PolicySettings, seed: int) -> Policy:
    """Create a policy that places tasks with a Python function, and routes transfers with ElasticTree.

    The simulation raises `PolicyError` if the function returns an invalid assignment.

    Args:
        placer: A function that returns a server index for each task of a job.
        system: The cluster and its services.
        settings: The router's thresholds.
        seed: The seed of `SiteView.random` and of the router.
    """
    jobs = [_build_job_view(system, index) for index in range(len(system.services))]

    def create_driver(memory: Any) -> Driver:
        dispatchers = create_dispatcher(memory, system, state.USER, state.ELASTIC, settings, seed)
        site, assignment = SiteView(memory, seed), np.zeros(MAX_TASKS, np.int64)
        assignment_view = assignment.data  # a memoryview rejects non-integers, and is faster than the array
        run, launch = (
            bind_signature(run_engine, memory, dispatchers, 0.0),
            bind_signature(launch_on_servers, memory, assignment),
        )

        def run_until(until_s: float) -> None:
            while (service := run(memory, dispatchers, until_s)) != NONE:
                job = jobs[service]
                servers = placer(job, site)
                try:
                    for position, server in zip(range(len(job.tasks)), servers, strict=True):
                        assignment_view[position] = server
                except TypeError, ValueError:
                    raise PolicyError(
                        f"the policy returned {servers!r}. Return one server number for each task"
                    ) from None
                if (position := launch(memory, assignment)) != NONE:
                    hint = " that none of its parents is on" if job.spread else ""
                    raise PolicyError(
                        f"the policy put a '{job.tasks[position].role}' task on server {assignment[position]}. "
                        f"Choose one of the task's `servers`{hint}"
                    )

        return run_until

    return create_driver


def _build_job_view(system: System, index: int) -> JobView:
    job, tasks = system.services[index].job, []
    for role in job.tasks:
        parents = tuple(position for position, parent in enumerate(job.tasks) if parent in job.roles[role].input_bytes)
        tasks.append(
            TaskView(role, job.roles[role].run_s, parents, np.flatnonzero(system.get_allowed_servers(index, role)))
        )
    return JobView(system.services[index].name, tuple(tasks), job.spread, system.compute_slack_s(index))
