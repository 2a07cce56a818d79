"""A sweep's results as tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from flows.sweep.intervals import compare_groups
from flows.sweep.measures import RunMeasures
from flows.sweep.scenarios import Scenario

OUTPUT_FILES = ("runs.csv", "comparison.csv", "policies.csv")


@dataclass(frozen=True)
class Comparison:
    """All runs of a sweep. `results` is sorted by scenario number and seed."""

    scenarios: Sequence[Scenario]
    seeds: Sequence[int]
    results: Mapping[tuple[int, int], RunMeasures]

    def get_results(self, scenario: Scenario) -> list[RunMeasures]:
        """Return the result of `scenario` for each seed."""
        return [self.results[scenario.number, seed] for seed in self.seeds]

    def has_passed(self, scenario: Scenario) -> bool:
        """Return whether `scenario` passed with every seed."""
        return all(result.status == "ok" for result in self.get_results(scenario))

    @cached_property
    def measures(self) -> pd.DataFrame:
        """Each scenario's measures, compared with the first scenario's."""
        rows = [(*run, *key, value) for run, result in self.results.items() for key, value in result.measures.items()]
        values = pd.DataFrame(rows, columns=["scenario", "seed", "section", "measure", "value"])
        return compare_groups(values, ["section", "measure"], "scenario")

    def build_tables(self) -> dict[str, pd.DataFrame]:
        """Build the tables in `OUTPUT_FILES`, each with the varied values of its scenarios."""
        varied = pd.DataFrame([{"scenario": scenario.number, **scenario.values} for scenario in self.scenarios])
        tables = self._build_run_table(), self.measures, self.policies
        return {name: varied.merge(table, on="scenario") for name, table in zip(OUTPUT_FILES, tables, strict=True)}

    def _build_run_table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"scenario": number, "seed": seed, "status": run.status, "problem": run.error or " ".join(run.failures)}
            | {"_".join(key): value for key, value in run.measures.items()}
            for (number, seed), run in self.results.items()
        ).assign(warnings=[" ".join(run.warnings) for run in self.results.values()])

    @cached_property
    def policies(self) -> pd.DataFrame:
        """Each policy's measures, compared with those of the first policy of its section in the same scenario."""
        rows = [(*run, *key, value) for run, result in self.results.items() for key, value in result.policies.items()]
        values = pd.DataFrame(rows, columns=["scenario", "seed", "section", "policy", "measure", "value"])
        return compare_groups(values, ["scenario", "section", "measure"], "policy")
