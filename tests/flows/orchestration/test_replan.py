"""One served run after another, without Prefect."""

import json
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import whole_site
from markdown_it import MarkdownIt

from flows.report import digest
from flows.report.page import Section, Table
from flows.run_config import configure_scheduled_run
from flows.runner import execute_run, ingest_inputs
from flows.steps import score_previous_forecast

SERVICES = dict.fromkeys(["power", "attribution", "ddc", "workflows", "batch"]) | {
    "services": {"validate_last": "1min"}
}
NEW = np.array([0, 70, 500, 65, 60])


def run_scheduled(directory):
    return execute_run(configure_scheduled_run(directory / "site.toml", directory / "live"))


def advance_trace_window(directory, counts, zone="UTC"):
    """Drop the first rows of the trace, and append `counts`."""
    counts = np.r_[whole_site.COUNTS, counts]
    times = whole_site.convert_to_timestamps(600 + 10 * (np.arange(len(counts)) - len(whole_site.COUNTS))).tz_convert(
        zone
    )
    pd.DataFrame({"time": times, "requests": counts})[3:].to_csv(directory / "demand.csv", index=False)


@pytest.mark.parametrize(
    ("section", "keys", "later", "zone"),
    [
        ("services", {"validate_last": "1min"}, 0, "UTC"),
        ("services", {"validate_last": "1min"}, 50, "Asia/Kolkata"),  # the old horizon is before the new validation
        ("ddc", {"validate_last": "1min", "scale": 2}, 0, "UTC"),
    ],
)
def test_run_reuses_model_and_scores_previous_forecast(tmp_path, section, keys, later, zone):
    whole_site.write_site(tmp_path, **SERVICES | {"services": None, section: keys})
    first = run_scheduled(tmp_path)
    assert first.summary["previous_forecast"]["unscored"] == {section: "there is no earlier forecast"}
    observed = np.r_[NEW, whole_site.COUNTS[:later]]
    predicted = first.table(f"{section}/forecast.csv").tail(12).head(len(observed))
    advance_trace_window(tmp_path, observed, zone)

    second = run_scheduled(tmp_path)
    actual = observed[:12] / 10
    errors = [actual - predicted[name] for name in ("p10", "p50", "p90")]
    losses = [
        np.maximum(level * error, (level - 1) * error) for level, error in zip((0.1, 0.5, 0.9), errors, strict=True)
    ]
    (score,) = second.summary["previous_forecast"]["scores"]
    assert (score["section"], score["steps"]) == (section, len(actual))
    assert score["pinball"] == pytest.approx(np.mean(losses))
    assert score["mae"] == pytest.approx(errors[1].abs().mean())
    assert 0 < score["p90_coverage"] == (errors[2] <= 0).mean() < 1
    assert second.table("previous_forecast/steps.csv")["actual"].tolist() == pytest.approx(actual)
    assert f"P90 in {score['p90_coverage']:.1%} of the" in (second.folder / "report.html").read_text()
    assert later or second.summary[section]["model_reused"]


def test_incompatible_forecast_is_not_scored(tmp_path):
    def get_unscored_reason(**keys):
        site = whole_site.write_site(tmp_path, **SERVICES | {"services": SERVICES["services"] | keys})
        advance_trace_window(tmp_path, NEW)
        sections, _ = ingest_inputs(configure_scheduled_run(site, directory))
        return score_previous_forecast(sections, directory).unscored.get("services")

    whole_site.write_site(tmp_path, **SERVICES)
    directory = run_scheduled(tmp_path).folder
    assert get_unscored_reason() is None
    assert "does not continue" in get_unscored_reason(scale=2)
    assert "the step has changed" in get_unscored_reason(step="20s")
    assert "other names" in get_unscored_reason(name="web")
    (directory / "services/forecast.csv").write_text("my,own\nnotes,here\n")
    assert "cannot be read" in get_unscored_reason()


def test_failed_plan_keeps_last_good_run(tmp_path):
    def read_files(directory):
        return {
            path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and "failed" not in path.parts
        }

    sections = {name: keys for name, keys in SERVICES.items() if name != "power"}
    whole_site.write_site(tmp_path, **sections)
    good = run_scheduled(tmp_path)
    before = read_files(good.folder)
    assert good.passed and good.folder / "exports/joulery.prom" in before

    whole_site.write_site(tmp_path, cap={0: 10}, **sections)
    advance_trace_window(tmp_path, [60] * 2)
    failed = run_scheduled(tmp_path)
    assert (failed.passed, failed.folder) == (False, good.folder / "failed")
    assert read_files(good.folder) == before and not (failed.folder / "exports").exists()
    assert json.loads((failed.folder / "summary.json").read_text())["power"]["passed"] is False

    whole_site.write_site(tmp_path, **sections)
    advance_trace_window(tmp_path, [60] * 5)
    recovered = run_scheduled(tmp_path)
    assert (recovered.folder, recovered.summary["previous_forecast"]["steps"]) == (good.folder, 3)


@pytest.mark.parametrize(
    "name", ["![a](http://127.0.0.1/a.png)", "<b>a</b> &amp;", "a | *b* `c`", "a\n\n# b\r\r- [c](d)", "www.example.com"]
)
def test_artifact_escapes_names(name):
    class Page(HTMLParser):
        tags, texts = [], []
        handle_data = texts.append

        def handle_starttag(self, tag, attributes):
            self.tags.append(tag)

    section = Section("Title", name, [], [Table(name, name, [name], [[name]])], warnings=[name])
    Page().feed(MarkdownIt().enable("table").render(digest.render_markdown(section)))
    assert " ".join(Page.tags) == "h2 p h3 ul li h3 p table thead tr th tbody tr td"
    assert Page.texts.count(name) == 6
