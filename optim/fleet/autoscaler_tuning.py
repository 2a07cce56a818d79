"""The search for the autoscaler's best settings. It uses hindsight, which deliberately favours this baseline."""

from dataclasses import dataclass

from joulery_values.arguments import convert_arguments
from optim.fleet.autoscaler import MAX_SCALE_DOWN_DELAY_S, AutoscalerSettings, simulate_autoscaler
from simcore.arrivals import Workload
from simcore.fleet.pool import Pool
from simcore.fleet.simulation import presample_arrivals

_DELAYS_S = (300, 60, 900, 0, 1800, MAX_SCALE_DOWN_DELAY_S)
_MIN_PERCENT = 5
_MAX_PERCENT = 95
_CURVE_PERCENTS = (30, 50, 60, 70, 80, 90)
# The replica count is an integer, so latency is not monotonic in the target, and bisection can stop too low.
_REFINEMENT_OFFSETS = (1, 2, 3, 5)


@dataclass(frozen=True)
class SweepPoint:
    """The result of one setting.

    Attributes:
        settings: The autoscaler's settings.
        energy_j: The servers' energy.
        p99_s: The 99th percentile of the latency.
        mean_spare_servers: The mean number of powered servers above the mean number of busy ones.
        missed: The number of jobs that miss their deadline.
    """

    settings: AutoscalerSettings
    energy_j: float
    p99_s: float
    mean_spare_servers: float
    missed: int


@dataclass(frozen=True)
class AutoscalerSweep:
    """The simulated settings.

    Attributes:
        points: All results, by increasing energy.
        best: The result with the least energy that meets the objective, or else the one with the lowest P99.
    """

    points: list[SweepPoint]
    best: SweepPoint

    @property
    def frontier(self) -> list[SweepPoint]:
        """The Pareto frontier of energy and P99, by increasing energy."""
        frontier = self.points[:1]
        for point in self.points:
            if point.p99_s < frontier[-1].p99_s:
                frontier.append(point)
        return frontier


@convert_arguments
def sweep_autoscaler(
    pool: Pool, workload: Workload, p99_s: float, seed: int, base: AutoscalerSettings | None = None
) -> AutoscalerSweep:
    """Search the target utilization, in whole percent, and the scale-down delay.

    For each delay, a bisection finds the highest target that meets the objective. It stops early at a target that
    misses the objective with more energy than the best so far, because lower targets use more energy still.

    Args:
        pool: The servers and the job.
        workload: The arrivals of one service, with its warm-up.
        p99_s: The objective for the 99th percentile of the latency, in seconds.
        seed: The seed of the arrival times and run times.
        base: The site's own settings, which are one of the points and supply the interval and the tolerance.

    Returns:
        The trade-off between energy and P99, and the best setting.
    """
    search = _Search(pool, presample_arrivals(workload, seed), p99_s, seed, base or AutoscalerSettings())
    search.evaluate_settings(search.base)
    for percent in _CURVE_PERCENTS:
        search.evaluate_target(percent, _DELAYS_S[0])
    for delay_s in _DELAYS_S:
        search.bisect_target(delay_s)
    settings = search.select_best().settings
    for offset in _REFINEMENT_OFFSETS:
        search.evaluate_target(min(round(100 * settings.target_utilization) + offset, 100), settings.scale_down_delay_s)
    points = sorted(search.points.values(), key=lambda point: (point.energy_j, point.p99_s))
    return AutoscalerSweep(points, search.select_best())


class _Search:
    def __init__(self, pool: Pool, workload: Workload, p99_s: float, seed: int, base: AutoscalerSettings) -> None:
        self.pool, self.workload, self.p99_s, self.seed, self.base = pool, workload, p99_s, seed, base
        self.points: dict[AutoscalerSettings, SweepPoint] = {}

    def evaluate_settings(self, settings: AutoscalerSettings) -> SweepPoint:
        if settings not in self.points:
            outcome = simulate_autoscaler(self.pool, self.workload, settings, self.seed)
            self.points[settings] = SweepPoint(
                settings, outcome.energy_j, outcome.p99_s, outcome.mean_spare_servers, outcome.missed
            )
        return self.points[settings]

    def evaluate_target(self, percent: int, delay_s: float) -> SweepPoint:
        updates = {"target_utilization": percent / 100, "scale_down_delay_s": float(delay_s)}
        return self.evaluate_settings(self.base.model_copy(update=updates))

    def select_best(self) -> SweepPoint:
        return min(self.points.values(), key=lambda point: (max(point.p99_s, self.p99_s), point.energy_j))

    def bisect_target(self, delay_s: float) -> None:
        """Search outwards from the best target so far with a doubling stride, and then bisect."""
        feasible_percent, infeasible_percent = _MIN_PERCENT - 1, _MAX_PERCENT + 1
        percent, stride = round(100 * self.select_best().settings.target_utilization), 2
        while infeasible_percent - feasible_percent > 1:
            if not feasible_percent < percent < infeasible_percent:
                percent = (feasible_percent + infeasible_percent) // 2
            point, best = self.evaluate_target(percent, delay_s), self.select_best()
            if point.p99_s <= self.p99_s:
                feasible_percent, percent = percent, percent + stride
            elif best.p99_s <= self.p99_s and point.energy_j >= best.energy_j:
                return
            else:
                infeasible_percent, percent = percent, percent - stride
            stride *= 2
