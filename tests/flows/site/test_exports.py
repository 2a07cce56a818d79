"""The exports of a whole site."""

import re
import shutil
import subprocess

import pandas as pd
import pytest
import whole_site

from flows.publishing import build_outputs
from flows.run_config import configure_site_run
from flows.runner import compute_results, execute_run
from flows.site.exports import build_exports

END_S = whole_site.START.timestamp() + 600  # of the traces
TITLE = 'a "site" \\ of\nours} 1'


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    changes = {"services": {"period": "30s"}, "batch": {"node_names": "n[01-24]"}}
    return configure_site_run(whole_site.write_site(directory, attribution=None, workflows=None, **changes), directory)


@pytest.fixture(scope="module")
def run(config):
    return compute_results(config)


def render_textfile(results, now_s, title="t"):
    return {file.name: file.text for file in build_exports(results, None, title, now_s, {}).files}["joulery.prom"]


def replace_table(run, section, name, table):
    result = run.results[section]
    return {section: result.model_copy(update={"tables": result.tables | {name: table}})}


def build_outputs_at(config, run, now_s):
    return build_outputs(config, run, build_exports(run.results, run.verdict, "t", now_s, {}))


def parse_values(text, metric):
    return [int(value) for value in re.findall(rf"^{metric}.* (\d+)$", text, re.MULTILINE)]


def test_promtool_accepts_textfile_with_special_characters(run):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed")
    text = render_textfile(run.results, END_S, TITLE)
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
    assert r'joulery_awake_servers{site="a \"site\" \\ of\nours} 1"}' in text
    assert all(re.fullmatch(r"#.*|.*\} \d+", line) for line in text.splitlines())  # no timestamps


def test_textfile_covers_current_and_next_period(run):
    starts = run.results["services"].tables["plan.csv"]["start"].repeat([4, 1, 2, 3])
    awake = pd.DataFrame({"start": starts, "kind": "server", "name": list("abcd" + "a" + "ab" + "abc")})
    results = replace_table(run, "services", "awake.csv", awake)
    texts = [render_textfile(results, END_S + since_s) for since_s in (0, 30, 65, 119)]
    assert [parse_values(text, "joulery_awake_servers") for text in texts] == [[4], [2], [3], [3]]
    assert [parse_values(text, "joulery_plan_expiry")[0] - END_S for text in texts] == [60, 90, 120, 120]
    assert re.findall('server="(.)"', texts[1]) == ["a", "b"]


def test_replicas_are_maximum_of_remaining_plan(run):
    plan = pd.DataFrame({"time_s": [0, 20, 50], "service": "s", "step": 1, "micro_service": "m", "workers": [9, 2, 4]})
    results = replace_table(run, "ddc", "plan.csv", plan)
    assert [parse_values(render_textfile(results, END_S + since_s), "joulery_replicas") for since_s in (19, 20)] == [
        [9],
        [4],
    ]


def test_site_lists_exports_and_warns_after_expiry(config, run):
    current, late = (build_outputs_at(config, run, END_S + since_s) for since_s in (0, 7200))
    assert list(current)[:2] == ["power", "exports"]
    named = [action.partition(":")[0] for action in current["power"].section.actions[-2:]]
    assert named == list(current["exports"].files) == ["exports/slurm-reservations.sh", "exports/joulery.prom"]
    assert [len(outputs["exports"].section.warnings) for outputs in (current, late)] == [0, 2]


def test_reservation_keeps_batch_within_budget(config, run):
    outputs = build_outputs_at(config, run, END_S)
    script = outputs["exports"].files["exports/slurm-reservations.sh"].decode()
    ((start, end, first),) = re.findall(r"^reserve (\S+) (\S+) 'n\[(\d+)-24\]'", script, re.MULTILINE)
    assert (start, end) == ("2026-03-03T17:00:00", "2026-03-03T17:30:00")
    free, dip = int(first) - 1, outputs["power"].files["power/plan.csv"].query("cap_w == 14_000")
    assert 0 <= dip["batch_w"].min() - (400 * free + 100 * (24 - free)) < 400 - 100


def test_failed_plan_removes_previous_exports(tmp_path):
    only_batch = dict.fromkeys(["attribution", "services", "ddc", "workflows"])
    only_batch["batch"] = {"node_names": "n[01-24]", "compare": False}
    for cap_w, files in [(40_000, ["slurm-reservations.sh"]), (1000, [])]:
        run = execute_run(
            configure_site_run(whole_site.write_site(tmp_path, {0: cap_w}, **only_batch), tmp_path / "out", 0)
        )
        assert (run.passed, [path.name for path in run.folder.glob("exports/*")]) == (bool(files), files)
