"""What a sweep keeps of each run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import pandas as pd

from flows.publishing import RunResults, build_outputs
from flows.report.measures import Measure
from flows.run_config import RunConfig
from flows.site.report import MEASURES as SITE_MEASURES
from flows.site.site_file import POWER, load_section_type
from flows.site.verdict import collect_failures
from flows.workloads.exports import Exports

POLICIES_FILE = "policies.csv"


class LostRunError(Exception):
    """A run gave no result. This fails its own task, and no other."""


@dataclass(frozen=True)
class RunMeasures:
    """The result of one scenario with one seed.

    Attributes:
        measures: The values by section and key.
        policies: The values by section, policy and key.
        failures: Why the site failed its validation.
        warnings: The warnings of all sections.
        notes: The notes of all sections.
        error: Why the run gave no result.
        window_s: The length of the site's validation window; 0 without `[power]`.
    """

    measures: dict[tuple[str, str], float] = field(default_factory=dict)
    policies: dict[tuple[str, str, str], float] = field(default_factory=dict)
    failures: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    error: str = ""
    window_s: float = 0.0

    @property
    def status(self) -> str:
        """The column `status` of runs.csv."""
        return "error" if self.error else "failed validation" if self.failures else "ok"

    def raise_for_error(self) -> RunMeasures:
        """Raise `LostRunError` if the run gave no result, and return it otherwise."""
        if self.error:
            raise LostRunError(self.error)
        return self


def get_measures(section_name: str) -> Mapping[str, Measure]:
    """Return the measures of a section, or of `[power]`."""
    return SITE_MEASURES if section_name == POWER else load_section_type(section_name).measures


def get_section_title(section_name: str) -> str:
    """Return the heading of a section's measures."""
    return "The whole site" if section_name == POWER else load_section_type(section_name).title


def select_measures(section_name: str, summary: Mapping[str, Any], policies: pd.DataFrame | None) -> dict[str, float]:
    """Select a section's measures from its `summary`, or else from the row "plan" of its `POLICIES_FILE`."""
    values = _select_numbers({**_index_policies(policies).get("plan", {}), **summary})
    return {key: values[key] for key in get_measures(section_name) if key in values}


def measure_run(config: RunConfig, run: RunResults) -> RunMeasures:
    """Extract the measures of every section and policy from `run`."""
    measures: dict[tuple[str, str], float] = {}
    policies: dict[tuple[str, str, str], float] = {}
    outputs = build_outputs(config, run, Exports())
    for name, output in outputs.items():
        table = run.results[name].tables.get(POLICIES_FILE) if name in run.results else None
        measures |= {(name, key): value for key, value in select_measures(name, output.summary, table).items()}
        for policy, row in (_index_policies(table) or output.summary.get("policies") or {}).items():
            policies |= {(name, str(policy), key): value for key, value in _select_numbers(row).items()}
    sections = [output.section for output in outputs.values()]
    warnings = tuple(f"{section.title}: {warning}" for section in sections for warning in section.warnings)
    notes = tuple(f"{section.title}: {note}" for section in sections for note in section.notes)
    failures, window_s = collect_failures(run.results, run.verdict), run.verdict.plan.end_s if run.verdict else 0.0
    return RunMeasures(measures, policies, tuple(failures), warnings, notes, window_s=window_s)


def _index_policies(table: pd.DataFrame | None) -> dict[Any, dict[Any, Any]]:
    return {} if table is None else table.set_index("policy").to_dict("index")


def _select_numbers(values: Mapping[Any, object]) -> dict[str, float]:
    return {str(key): float(value) for key, value in values.items() if isinstance(value, Real)}
