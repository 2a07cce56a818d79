"""The paper's latency model at the standard rates (Eqs. 1 to 3, 6 and 7), which defines its thresholds."""

import numpy as np

from optim.result import ImpossibleError
from simcore.arrays import Floats, Ints
from simcore.ddc.center import Center, Route
from simcore.ddc.queues import mmc_wait_s


class Thresholds:
    """The latency and waiting thresholds of a data center's services.

    Attributes:
        standard_per_s: The standard request rate, by step.
        link_s: The latency of each link at the standard traffic, by service.
        path_s: The latency of each path at the standard traffic, by service.
        first_workers: The worker count at deployment, by step.

    Raises:
        ImpossibleError: The services cannot be deployed at their standard rates.
    """

    def __init__(self, center: Center) -> None:
        self.center = center
        self.standard_per_s = np.array([service.standard_per_s for service in center.services])[center.service_of]
        self.link_s = [center.link_latency_s(service.standard_packets_per_s) for service in center.services]
        self._check_links()
        self.path_s = [center.sum_along_paths(link_s) for link_s in self.link_s]  # Eq. 3, by service
        self.first_workers = np.concatenate(
            [self._compute_initial_workers(service) for service in range(len(center.services))]
        )
        if self.first_workers.sum() > center.max_workers:
            raise ImpossibleError(
                f"the services need {len(center.steps)} queues and {self.first_workers.sum():,} workers at their "
                f"standard rates, but the pools have capacity for {max(center.max_workers, 0):,} workers. Enlarge the "
                "pools, or lower standard_per_s."
            )

    def run_s(self, step: int, route: Route) -> float:
        """Return the run time in seconds of a worker on `route` at the standard traffic.

        This is the term in braces in Eq. 1, without the wait.
        """
        link_s = self.link_s[self.center.steps[step].service]
        paging_s = self.center.steps[step].work.faults * sum(link_s[link] for link in route.paging)
        transfer_s = sum(link_s[link] for link in route.inbound + route.outbound)
        return float(self.center.local_s(step, route.compute) + paging_s + transfer_s)

    def wait_s(self, step: int, worker_count: int, run_s: float) -> float:
        """Return the mean wait in seconds of Eq. 7, for workers with run time `run_s` at the standard rate."""
        return mmc_wait_s(float(self.standard_per_s[step]), int(worker_count), float(run_s))

    def _check_links(self) -> None:
        for name, link_s in zip(self.center.profile.services, self.link_s, strict=True):
            if np.isinf(link_s).any():
                raise ImpossibleError(
                    f"standard_packets_per_s of service '{name}' overloads a link with a capacity of "
                    f"{self.center.capacity_per_s.min():,.0f} packets per second. Lower standard_packets_per_s."
                )

    def _compute_initial_workers(self, service: int) -> Ints:
        """Return the minimum worker counts with which Eq. 18 holds on the fastest pair of pools."""
        center = self.center
        steps = np.flatnonzero(center.service_of == service).tolist()
        run_times_s = np.array([self._compute_min_run_s(step) for step in steps])
        slack_s = center.limit_s[service] - center.entry_s[service] - run_times_s.sum()
        if slack_s <= 0:
            raise ImpossibleError(
                f"service '{list(center.profile.services)[service]}' takes {center.limit_s[service] - slack_s:.4g} s "
                f"on the fastest pools without queueing, over its limit_s of {center.limit_s[service]:g}. "
                "Raise that limit."
            )
        workers = np.minimum(self.standard_per_s[steps] * run_times_s, center.size.sum()).astype(np.int64) + 1
        while workers.sum() <= center.max_workers:
            waits_s: Floats = np.array(list(map(self.wait_s, steps, workers, run_times_s, strict=True)))
            if waits_s.sum() <= slack_s:
                break
            workers[waits_s.argmax()] += 1
        return workers

    def _compute_min_run_s(self, step: int) -> float:
        center = self.center
        paging_s = self.path_s[center.steps[step].service][np.ix_(center.memory, center.compute)].min(axis=(0, 2))
        return float((center.local_s(step, center.compute) + center.steps[step].work.faults * paging_s).min())
