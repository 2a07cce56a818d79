"""The page that shows runs side by side. The first run is the reference."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path

from flows.comparison.differences import find_input_differences, find_setting_differences
from flows.comparison.power_charts import build_power_section
from flows.comparison.stored_run import StoredRun, read_stored_run
from flows.errors import InputError
from flows.formatting import format_count, format_duration, format_money, format_percent
from flows.report import charts
from flows.report.measures import Measure
from flows.report.page import Link, Section, Table, render_page
from flows.report.time_axis import format_time_label
from flows.site.site_file import POWER
from flows.sweep.measures import get_measures, get_section_title

TITLE = "Comparison of runs"
FOOTER = "Each run's settings and input hashes are in its run.json."
MAX_RUNS = len(charts.PALETTE)
VERDICT_LABELS = {True: "passed", False: "FAILED", None: "no verdict"}
_MONEY_KEYS = {"total_cost", "cost", "demand_cost", "cost_saving", "perfect_foresight_saving"}  # of [power]
_RELATIVE_TOLERANCE = 1e-9


def render_comparison(directories: Sequence[Path], labels: Sequence[str], report_urls: Sequence[str]) -> str:
    """Render the result of `build_comparison_sections` as one offline HTML page."""
    return render_page(TITLE, build_comparison_sections(directories, labels, report_urls), FOOTER)


def build_comparison_sections(
    directories: Sequence[Path], labels: Sequence[str], report_urls: Sequence[str]
) -> list[Section]:
    """Read the runs in `directories` and compare them with the first.

    Args:
        directories: The run directories.
        labels: The name of each run.
        report_urls: The quoted URL of each run's report, relative to the page.

    Returns:
        The verdicts, the measures of each section, the power, and the settings and input files that differ.

    Raises:
        InputError: If there are fewer than 2 or more than `MAX_RUNS` directories, or one is not a readable run.
    """
    return build_sections(read_runs(directories, labels), report_urls)


def read_runs(directories: Sequence[Path], labels: Sequence[str]) -> dict[str, StoredRun]:
    """Read the runs of `build_comparison_sections`, keyed by their numbered labels."""
    if not 2 <= len(directories) <= MAX_RUNS:
        raise InputError(f"a comparison takes 2 to {MAX_RUNS} runs, but got {len(directories)}.")
    pairs = enumerate(zip(labels, directories, strict=True), 1)
    return {f"{number}: {label}": read_stored_run(directory) for number, (label, directory) in pairs}


def build_sections(runs: Mapping[str, StoredRun], report_urls: Sequence[str]) -> list[Section]:
    """Build the sections of `build_comparison_sections` from the result of `read_runs`."""
    names = dict.fromkeys(name for run in runs.values() for name, _ in run.measures)
    measures = [_build_measure_section(runs, name) for name in sorted(names, key=lambda name: name != POWER)]
    power = build_power_section(runs)
    site_count = int(POWER in names)
    return [
        _build_verdict_section(runs, report_urls),
        *measures[:site_count],
        *_build_difference_sections(runs),
        *([power] if power else []),
        *measures[site_count:],
    ]


def _build_verdict_section(runs: Mapping[str, StoredRun], report_urls: Sequence[str]) -> Section:
    rows = [
        [
            Link(label, url),
            VERDICT_LABELS[run.passed],
            format_time_label(run.started.isoformat(timespec="minutes")),
            _format_window(run),
            run.version,
        ]
        for (label, run), url in zip(runs.items(), report_urls, strict=True)
    ]
    table = Table("Runs", "Each name links to its report.", ["Run", "Verdict", "Started", "Simulated", "Joulery"], rows)
    verdicts = [run.passed for run in runs.values()]
    answer = f"Of {len(runs)} runs, {verdicts.count(True)} passed and {verdicts.count(False)} failed."
    if None in verdicts:
        answer += f" No verdict is recorded for {verdicts.count(None)}."
    return Section(
        "Verdicts", f"{answer} Differences are from run {next(iter(runs))}.", [], [table], [*_list_warnings(runs)]
    )


def _format_window(run: StoredRun) -> str:
    length_s = run.summaries.get(POWER, {}).get("end_s")
    return format_duration(length_s) if isinstance(length_s, int | float) else "n/a"


def _get_interval(run: StoredRun) -> tuple[object, str]:
    """Return the start and the length of a site's simulation. One instant is equal at any UTC offset."""
    start, length_s = (str(run.summaries[POWER].get(key)) for key in ("time_0", "end_s"))
    if isinstance(run.summaries[POWER].get("time_0"), str):
        with suppress(ValueError):
            return datetime.fromisoformat(start), length_s
    return start, length_s


def _list_warnings(runs: Mapping[str, StoredRun]) -> Iterator[str]:
    for label, run in runs.items():
        if run.passed is False:
            yield f"Run {label} failed its validation, so its figures may omit work. {' '.join(run.failures)}"
    sites = [run for run in runs.values() if POWER in run.summaries]
    if len({_get_interval(run) for run in sites}) > 1:
        yield "The runs simulated different intervals, so their totals are not directly comparable."
    if len({run.currency for run in sites}) > 1:
        yield "The runs have different currencies. Costs are subtracted only within one currency."
    if len({run.version for run in runs.values()}) > 1:
        yield "Different releases of Joulery wrote these runs, so their defaults and models may differ."


def _build_measure_section(runs: Mapping[str, StoredRun], name: str) -> Section:
    (reference_label, reference), *others = runs.items()
    header = ["Measure", reference_label]
    for number, (label, _) in enumerate(others, 2):
        header += [label, f"Run {number} minus run 1"]
    rows, changed_count = [], 0
    for key, measure in get_measures(name).items():
        if not any((name, key) in run.measures for run in runs.values()):
            continue
        is_money = name == POWER and key in _MONEY_KEYS
        reference_value = reference.measures.get((name, key), math.nan)
        cells, differences = [], []
        for run in runs.values():
            value = run.measures.get((name, key), math.nan)
            shown = measure._replace(format_value=partial(format_money, currency=run.currency)) if is_money else measure
            is_comparable = not is_money or run.currency == reference.currency
            differences.append(_format_difference(shown, value, reference_value if is_comparable else math.nan))
            cells += [shown.format_value(value) if math.isfinite(value) else "n/a", differences[-1]]
        changed_count += bool(set(differences) - {"0", "n/a"})
        rows.append([measure.title, cells[0], *cells[2:]])
    answer = f"The runs differ in {changed_count} of {format_count(len(rows), 'measure')}."
    if missing_labels := [label for label, run in runs.items() if name not in run.summaries]:
        missing = f"There is no result for [{name}] in run {' or run '.join(missing_labels)}."
        answer = f"{missing} {answer}" if changed_count else missing
    caption = "Each run is one simulation. A sweep gives confidence intervals over seeds."
    return Section(get_section_title(name), answer, [], [Table("Measures", caption, header, rows)])


def _format_difference(measure: Measure, value: float, reference: float) -> str:
    if not math.isfinite(difference := value - reference):
        return "n/a"
    if math.isclose(value, reference, rel_tol=_RELATIVE_TOLERANCE):
        return "0"
    text = ("+" if difference > 0 else "-") + measure.format_value(abs(difference))
    if measure.format_value is format_percent:
        return text.replace("%", " points")
    return f"{text} ({difference / reference:+,.1%})" if reference > 0 else text


def _build_difference_sections(runs: Mapping[str, StoredRun]) -> Iterator[Section]:
    stored_runs = [*runs.values()]
    for noun, caption, differences in [
        ("setting", "Resolved values, with durations in seconds.", find_setting_differences(stored_runs)),
        ("input file", "The start of each file's SHA-256.", find_input_differences(stored_runs)),
    ]:
        title = f"{noun.capitalize()}s"
        rows = [[key, *texts] for key, texts in differences.items()]
        tables = [Table(f"{title} that differ", caption, [noun.capitalize(), *runs], rows)] if rows else []
        answer = f"The runs differ in {format_count(len(rows), noun)}." if rows else f"The {noun}s are identical."
        yield Section(title, answer, [], tables)
