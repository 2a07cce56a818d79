"""The page that lists the runs that `joulery serve` has kept."""

from collections.abc import Sequence
from datetime import UTC
from urllib.parse import quote, urlencode

from flows.comparison.page import VERDICT_LABELS
from flows.comparison.stored_run import read_summary
from flows.errors import InputError
from flows.formatting import format_count
from flows.outputs.history import SCHEDULED, KeptRun
from flows.outputs.run import REPORT
from flows.report.page import Link, Section, Table, render_page

_HEADER = ["Finished (UTC)", "Verdict", "Kind", "Saving", "Comparison", "Prefect run"]
_CAPTION = "Newest first. The time links to the run's report. A what-if run never replaces the current plan."


def render_history(runs: Sequence[KeptRun]) -> str:
    """Render `runs`, which are sorted newest first, with links that are relative to the history's URL."""
    current = next((run for run in runs if run.is_current), None)
    if not runs:
        answer = "No run has finished yet."
    elif current:
        answer = f"The current plan is from {_format_finish_time(current)} UTC."
    else:
        answer = "None of these runs is the current plan."
    latest = next((run for run in runs if run.kind == SCHEDULED), None)
    failures = []
    if latest and not latest.passed:
        failures.append(f"The latest scheduled run, at {_format_finish_time(latest)} UTC, failed its validation.")
    rows = [_build_row(run, current) for run in runs]
    tables = [Table(format_count(len(runs), "run"), _CAPTION, _HEADER, rows)] if runs else []
    section = Section("Runs", answer, [], tables, failures=failures)
    return render_page("History of runs", [section], "Reload this page to see newer runs.")


def _build_row(run: KeptRun, current: KeptRun | None) -> list[str]:
    if current and not run.is_current:
        comparison: str = Link("compare with current", f"compare?{urlencode({'run': [current.id, run.id]}, True)}")
    else:
        comparison = "current plan" if run.is_current else "n/a"
    return [
        Link(_format_finish_time(run), f"runs/{quote(run.id)}/{REPORT}"),
        VERDICT_LABELS[run.passed],
        run.kind,
        _read_saving(run),
        comparison,
        Link(run.name, f"../v2/runs/flow-run/{quote(run.flow_run_id)}") if run.flow_run_id else run.name,
    ]


def _format_finish_time(run: KeptRun) -> str:
    return f"{run.finished.astimezone(UTC):%Y-%m-%d %H:%M:%S}"


def _read_saving(run: KeptRun) -> str:
    """The headline of the run's report. A failed run may have saved by leaving work undone, so it has none."""
    try:
        return str(read_summary(run.directory)["overview"]["savings"][0]["value"]) if run.passed else "n/a"
    except InputError, LookupError, TypeError:  # the run has no saving, or was pruned after it was listed
        return "n/a"
