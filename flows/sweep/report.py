"""The report of a sweep: which scenarios passed, and then each section's measures side by side."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd

from flows.errors import format_option
from flows.formatting import format_count, format_percent
from flows.report import charts
from flows.report.measures import Measure
from flows.report.page import Chart, Metric, Section, Table
from flows.site.site_file import ATTRIBUTION, CALIBRATION, POWER
from flows.sweep.comparison import Comparison
from flows.sweep.measures import POLICIES_FILE, get_measures, get_section_title
from flows.sweep.scenarios import Scenario
from flows.workloads.registry import WORKLOADS

_MEASURES_FILE = "comparison.csv"
_MAX_MESSAGES = 5
_MAX_POLICY_ROWS = 60
_MAX_CHARTED_SCENARIOS = 40
_STATUS_LABELS = {"ok": "ok", "failed validation": "FAILED validation", "error": "no result"}
_METHOD_NOTE = (
    "Each interval is Student's, at 95%, and covers what the seed decides: not another day's demand, nor a simulator's "
    "error. Of twenty changes that are only chance, one will seem real."
)


def build_sections(comparison: Comparison, warnings: Sequence[str], notes: Sequence[str]) -> list[Section]:
    """Build the overview, with `warnings` and `notes`, and a section for each site section that has measures."""
    names = [
        name for name in (POWER, *WORKLOADS, ATTRIBUTION, CALIBRATION) if name in set(comparison.measures["section"])
    ]
    return [_build_overview(comparison, warnings, notes), *(_build_section(comparison, name) for name in names)]


def _build_overview(comparison: Comparison, warnings: Sequence[str], notes: Sequence[str]) -> Section:
    scenarios, statuses = comparison.scenarios, Counter(result.status for result in comparison.results.values())
    answer = f"Ran {format_count(len(scenarios), 'scenario')} with {format_count(len(comparison.seeds), 'seed')}."
    metrics = [Metric("Runs with a result", f"{statuses.total() - statuses['error']:,} of {statuses.total():,}")]
    if statuses["error"]:
        answer += f" {format_count(statuses['error'], 'run')} gave no result."
    if any(POWER in scenario.tables for scenario in scenarios):
        passed_count = sum(map(comparison.has_passed, scenarios))
        answer += f" Scenarios that passed the validation with every seed: {passed_count:,}."
        metrics.append(Metric("Scenarios that passed", f"{passed_count:,} of {len(scenarios):,}", "with every seed"))
    header = ["Scenario", *scenarios[0].values, "Result"]
    rows = [[str(item.number), *item.values.values(), _format_statuses(comparison, item)] for item in scenarios]
    table = Table("Scenarios", "The site file, with these values in the place of its own.", header, rows, "runs.csv")
    warnings = [*_list_problems(comparison, "failed validation"), *warnings, *_warn_of_unused_keys(comparison)]
    warnings += _count_warnings(comparison)
    if len(comparison.seeds) == 1:
        warnings.append(f"One seed gives no confidence intervals. Raise {format_option('seeds')}.")
    notes = [_METHOD_NOTE, *notes, *_find_common_notes(comparison)]
    return Section("Sweep", answer, metrics, [table], warnings, notes, failures=_list_problems(comparison, "error"))


def _format_statuses(comparison: Comparison, scenario: Scenario) -> str:
    counts = Counter(_STATUS_LABELS[result.status] for result in comparison.get_results(scenario))
    total = counts.total()
    return ", ".join(f"{label} ({count} of {total})" if count < total else label for label, count in counts.items())


def _list_problems(comparison: Comparison, status: str) -> list[str]:
    """The first run of each scenario that has `status`."""
    problems: dict[int, str] = {}
    for (number, seed), result in comparison.results.items():
        if result.status == status:
            what = f"gave no result: {result.error}" if result.error else f"failed its validation: {result.failures[0]}"
            problems.setdefault(
                number, f"Scenario {number} ({comparison.scenarios[number - 1].label}), seed {seed}, {what}"
            )
    return _truncate_messages([*problems.values()])


def _count_warnings(comparison: Comparison) -> list[str]:
    counts = Counter(warning for result in comparison.results.values() for warning in set(result.warnings))
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return _truncate_messages([f"{text} ({count:,} of {len(comparison.results):,} runs)" for text, count in ranked])


def _truncate_messages(messages: list[str]) -> list[str]:
    if len(messages) <= _MAX_MESSAGES:
        return messages
    return [*messages[:_MAX_MESSAGES], f"runs.csv has {len(messages) - _MAX_MESSAGES:,} more like these."]


def _find_common_notes(comparison: Comparison) -> list[str]:
    notes = [result.notes for result in comparison.results.values() if not result.error]
    return [note for note in (notes[0] if notes else ()) if all(note in run_notes for run_notes in notes)]


def _warn_of_unused_keys(comparison: Comparison) -> Iterator[str]:
    """A key has no effect if, for example, each service of the section overrides it."""
    if any(result.error for result in comparison.results.values()):
        return
    for key in comparison.scenarios[0].values:
        outcomes: dict[tuple[str, ...], set[str]] = {}
        for scenario in comparison.scenarios:
            other_values = tuple(value for name, value in scenario.values.items() if name != key)
            outcome = repr([(result.status, result.measures) for result in comparison.get_results(scenario)])
            outcomes.setdefault(other_values, set()).add(outcome)
        if len(outcomes) < len(comparison.scenarios) and all(len(group) == 1 for group in outcomes.values()):
            yield f"The values of {key} made no difference to any measure in this report."


def _build_section(comparison: Comparison, name: str) -> Section:
    table = comparison.measures[comparison.measures["section"] == name]
    by_key = {str(key): rows.set_index("scenario") for key, rows in table.groupby("measure")}
    measures = [(measure, by_key[key]) for key, measure in get_measures(name).items() if key in by_key]
    caption = "The mean over the seeds, and its 95% interval where the seed matters."
    blocks: list[Chart | Table] = [_build_table(comparison, "Means", caption, measures, _format_mean)]
    answer = "Nothing differs between the scenarios that have a result."
    if varied := [(measure, rows) for measure, rows in measures if rows["mean"].nunique() > 1]:
        answer = _describe_best(comparison, *measures[0])
        caption = (
            f"Each seed's run less that of scenario {table['against'].min()}, so that their shared luck cancels. "
            "A change in brackets may be chance."
        )
        blocks.append(_build_table(comparison, "Changes", caption, varied, _format_change))
        if len(comparison.scenarios) <= _MAX_CHARTED_SCENARIOS:
            blocks += [_build_chart(comparison, measure, rows) for measure, rows in varied[:2]]
    return Section(get_section_title(name), answer, [], [*blocks, *_build_policy_tables(comparison, name)])


def _build_policy_tables(comparison: Comparison, name: str) -> Iterator[Table]:
    """Yield the table of the policies of the section `name`, if it has several."""
    table = comparison.policies[comparison.policies["section"] == name]
    measures = {key: measure for key, measure in get_measures(name).items() if (table["measure"] == key).any()}
    if not measures or table["policy"].nunique() < 2:
        return
    keys = [*dict.fromkeys(zip(table["scenario"], table["policy"], strict=True))]
    cells = table.set_index(["scenario", "policy", "measure"]).to_dict("index")
    rows = [
        [f"{number}: {comparison.scenarios[number - 1].label}", policy]
        + [
            _format_mean(measure, cells[number, policy, key]) if (number, policy, key) in cells else "n/a"
            for key, measure in measures.items()
        ]
        for number, policy in keys[:_MAX_POLICY_ROWS]
    ]
    caption = f"Each policy's mean over the seeds, and its 95% interval. {POLICIES_FILE} has the paired differences"
    caption += f", and {len(keys) - len(rows):,} more rows like these." if len(keys) > len(rows) else "."
    header = ["Scenario", "Policy", *(measure.title for measure in measures.values())]
    yield Table("Policies", caption, header, rows, POLICIES_FILE)


def _describe_best(comparison: Comparison, measure: Measure, rows: pd.DataFrame) -> str:
    """A scenario that failed may have saved energy by leaving work undone, so it is never the best."""
    passed = rows[[comparison.has_passed(comparison.scenarios[number - 1]) for number in rows.index]]
    if passed.empty:
        return "No scenario passed with every seed, so none is named as the best."
    best = passed.loc[passed["mean"].idxmin()]
    among = " of those that passed" if len(passed) < len(comparison.scenarios) else ""
    if len(passed) > 1 and passed["mean"].nunique() == 1:
        return f"{measure.title} is {measure.format_value(best['mean'])} in each{among or ' scenario'}."
    number, mean = int(best.name), _format_mean(measure, best)
    answer = (
        f"{measure.title} is lowest in scenario {number} ({comparison.scenarios[number - 1].label}){among}: {mean}."
    )
    if best["against"] == number or not best["pairs"]:
        return answer
    change = _format_interval(measure, abs(best["change"]), best["change_high"] - best["change"])
    direction, caveat = (
        "more" if best["change"] > 0 else "less",
        ", which may be chance" if _is_insignificant(best) else "",
    )
    return f"{answer} That is {change} {direction} than in scenario {best['against']}{caveat}."


def _build_table(
    comparison: Comparison,
    title: str,
    caption: str,
    measures: Sequence[tuple[Measure, pd.DataFrame]],
    format_cell: Callable[[Measure, Any], str],
) -> Table:
    rows = [
        [
            f"{number}: {scenario.label}{' (FAILED)' if _has_failures(comparison, scenario) else ''}",
            *(
                format_cell(measure, table.loc[number]) if number in table.index else "n/a"
                for measure, table in measures
            ),
        ]
        for number, scenario in enumerate(comparison.scenarios, 1)
    ]
    return Table(title, caption, ["Scenario", *(measure.title for measure, _ in measures)], rows, _MEASURES_FILE)


def _has_failures(comparison: Comparison, scenario: Scenario) -> bool:
    return any(result.failures for result in comparison.get_results(scenario))


def _format_mean(measure: Measure, row: Any) -> str:
    return _format_interval(measure, row["mean"], row["high"] - row["mean"])


def _format_change(measure: Measure, row: Any) -> str:
    if row["against"] == row.name or not row["pairs"]:
        return "" if row["pairs"] else "n/a"
    sign = "+" if row["change"] > 0 else "-" if row["change"] else ""
    text = sign + _format_interval(measure, abs(row["change"]), row["change_high"] - row["change"])
    return f"({text})" if _is_insignificant(row) else text


def _is_insignificant(row: Any) -> bool:
    return bool(row["change"]) and not row["change_low"] * row["change_high"] > 0


def _format_interval(measure: Measure, value: float, half_width: float) -> str:
    if not half_width > 1e-9 * abs(value):
        return measure.format_value(value)
    if half_width < abs(value) / 10 and measure.format_value is not format_percent:  # it would get another unit
        return f"{measure.format_value(value)} ± {max(half_width / abs(value), 1e-3):.1%}"
    return f"{measure.format_value(value)} ± {measure.format_value(half_width)}"


def _build_chart(comparison: Comparison, measure: Measure, rows: pd.DataFrame) -> Chart:
    scenarios = [comparison.scenarios[number - 1] for number in rows.index]
    unit_size, unit = measure.select_unit(rows["mean"].abs().max())
    frame = (rows[["mean", "low", "high"]] / unit_size).assign(
        name=[f"{scenario.number}: {scenario.label}" for scenario in scenarios],
        verdict=["failed validation" if _has_failures(comparison, scenario) else "ok" for scenario in scenarios],
    )
    title = f"{measure.title} ({unit})" if unit else measure.title
    y = charts.encode_category("name") | {"axis": {"labelLimit": 260}}
    color = charts.encode_category("verdict", ["ok", "failed validation"], range=[charts.PALETTE[0], charts.PALETTE[3]])
    color |= {"legend": None} if (frame["verdict"] == "ok").all() else {}
    low, mean = (charts.encode_number(field, title, zero=False, padding=12) for field in ("low", "mean"))
    spec = charts.build_chart(
        charts.build_layer(frame, {"type": "rule", "strokeWidth": 2}, y=y, x=low, x2={"field": "high"}, color=color),
        charts.build_layer(frame, {"type": "circle", "size": 70, "opacity": 1}, y=y, x=mean, color=color),
        height=26 * len(frame),
    )
    return Chart(measure.title, "The mean over the seeds, with its 95% interval.", spec, _MEASURES_FILE)
