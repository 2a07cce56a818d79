"""`plan` against `easy` and `paper` on real logs with Zeus curves: python -m benchmarks.batch_policies

The peak is the highest power under `easy` with no limit. The limit is 70% of it, or all of it with a daily dip to 50%.
"""

from dataclasses import replace

from benchmarks.batch_scenarios import LOGS, load_scenario
from benchmarks.common import format_table_header, format_table_row
from benchmarks.synthetic import build_daily_dip_cap
from optim.caps import Scenario, Tuning, replay
from simcore.steps import StepPower, merge_step_times

# With None, each job gets a random curve. The named application is one on which the caps bind.
CURVES = [("V100", None), ("A40", None), ("V100", "imagenet/resnet50/256/adadelta")]


def compare_policies(scenario: Scenario) -> list[str]:
    """Replay the three policies, check that each holds the limit, and return the cells of a table row."""
    tuning = Tuning(backfill_depth=1 << 30)
    outcomes = easy, paper, plan = [replay(scenario, name, tuning).outcome for name in ("easy", "paper", "plan")]
    for outcome in outcomes:
        times_s = merge_step_times([outcome.power, scenario.limit])
        assert (outcome.power.sample_watts(times_s) <= scenario.limit.sample_watts(times_s)).all() and (
            outcome.ran == easy.ran
        ).all()
    best_baseline_s = min(easy.turnaround_s.mean(), paper.turnaround_s.mean())
    return [
        " / ".join(f"{outcome.turnaround_s.mean() / 3600:.2f}" for outcome in outcomes),
        f"{plan.turnaround_s.mean() / best_baseline_s:.2f}",
        f"{scenario.jobs.runtime_s[easy.ran].mean() / best_baseline_s:.2f}",
        f"{1 - plan.energy_j / easy.energy_j:.1%}",
        " / ".join(f"{outcome.wait_s.max() / 86400:.1f}" for outcome in outcomes),
    ]


def main() -> None:
    """Print a row for each combination of curves, log and limit."""
    print(
        format_table_header(
            "Curves", "Log", "Limit", "Turnaround (h)", "Ratio", "Floor", "Energy saved", "Longest wait (d)"
        )
    )
    for gpu, application in CURVES:
        for log in LOGS if (gpu, application) == CURVES[0] else list(LOGS)[:3]:
            scenario = load_scenario(log, gpu, application and {"*": application})
            unlimited = replay(scenario, "easy").outcome
            peak_w = unlimited.power.watts.max()
            limits = {
                "70%": StepPower.constant(0.7 * peak_w),
                "dip": build_daily_dip_cap(peak_w, peak_w / 2, 2 * unlimited.makespan_s),
            }
            for name, limit in limits.items():
                cells = [
                    f"{gpu}, ResNet-50" if application else gpu,
                    log,
                    name,
                    *compare_policies(replace(scenario, limit=limit)),
                ]
                print(format_table_row(cells), flush=True)


if __name__ == "__main__":
    main()
