"""The CPU time of one DDC decision, and the ant colony's distance from the optimum, under synthetic bursty demand."""

from dataclasses import dataclass, field

import numpy as np

from benchmarks.common import format_table_header
from flows.settings import profile
from optim.ddc import POLICIES, Outlook, Planner
from optim.ddc.checker import check
from optim.ddc.heuristic import run_ant_colony
from optim.ddc.model import solve_model
from optim.ddc.problem import Allocation, Problem
from optim.result import ImpossibleError, Result
from simcore.arrivals import Workload, synthetic_counts
from simcore.ddc.center import Center
from simcore.ddc.profile import Profile


@dataclass(frozen=True)
class RecordingPlanner(Planner):
    """A planner that records every problem that it solves."""

    problems: list[Problem] = field(default_factory=list)

    def solve(self, problem: Problem) -> Result[Allocation]:
        """Record `problem`, and solve it."""
        self.problems.append(problem)
        return super().solve(problem)


def simulate_decisions(side: int, rate_per_s: float, duration_s: int) -> tuple[list[float], list[Problem]]:
    """Return the CPU time and the problem of each decision on a `side` x `side` torus.

    Demand jumps fourfold unpredicted, so that single decisions allocate most of the pools at once.
    """
    keys = profile("edge-torus")
    keys["network"]["torus"] = [side, side]
    planner = RecordingPlanner(Center(Profile(**keys)), release_after_s=30)
    workload = Workload(synthetic_counts(rate_per_s, duration_s, 1.0, 0, 4.0, burst_s=30, calm_s=120)[None], 1.0)
    outlook, mix = Outlook.steady([rate_per_s / 3] * 3), np.full((1, 3), 1 / 3)
    replays = [planner.replay(policy, workload, outlook, mix) for policy in POLICIES]
    return [decision.cpu_s for replay in replays for decision in replay.decisions if decision.method], planner.problems


def print_ant_colony_gaps(problems: list[Problem]) -> None:
    """Print the ant colony's optimality gap, against the MILP solved to optimality without a warm start."""
    gaps, is_contended, failure_count = [], [], 0
    for problem in problems:
        if problem.count.sum() > 1 and np.isfinite(problem.bound):
            best = solve_model(problem, None, 30, 0, 0).solution
            if best is not None and (optimum := check(problem, best)) > 0:
                try:
                    gaps.append(check(problem, run_ant_colony(problem)) / optimum - 1)
                    is_contended.append(optimum > problem.bound * (1 + 1e-6))
                except ImpossibleError:
                    failure_count += 1
    contended = np.array(gaps)[is_contended]
    print(f"Ant colony over the MILP, {len(gaps)} decisions of several workers: mean {np.mean(gaps):.2%}")
    print(f"  the {len(contended)} in which needs compete: mean {contended.mean():.2%}, worst {contended.max():.2%}")
    print(f"  {failure_count} more that only the MILP solved")


def main() -> None:
    """Print the decision times and the optimality gaps."""
    simulate_decisions(3, 130, 2400)  # loads the compiled code and Pyomo
    print(format_table_header("Torus", "Decisions", "Median ms", "P99 ms", "Longest ms"))
    problems = {}
    for side, rate_per_s, duration_s in [(3, 130, 2400), (8, 1000, 900)]:
        times_s, problems[side] = simulate_decisions(side, rate_per_s, duration_s)
        cells = " | ".join(f"{1000 * time_s:.1f}" for time_s in np.percentile(times_s, [50, 99, 100]))
        print(f"| {side}x{side} | {len(times_s):,} | {cells} |", flush=True)
    print_ant_colony_gaps(problems[3])


if __name__ == "__main__":
    main()
