"""`joulery plan --set`."""

import json

import pytest
import whole_site

from flows.run_config import configure_site_run
from flows.runner import execute_run
from flows.site.overrides import apply_overrides, parse_overrides


def test_values_are_toml_or_text():
    options = ["a.b=2", "a.c = popcorns", "a.d=[1, 2]", 'a.e=rate(x{y="1,2"}[1m])', "a.f={g=true}"]
    assert list(parse_overrides(options).values()) == [2, "popcorns", [1, 2], 'rate(x{y="1,2"}[1m])', {"g": True}]


def test_list_entry_is_addressed_by_name_and_input_is_unchanged():
    tables = {"a": {"list": [{"name": "x"}, {"name": "y"}]}}
    edited = apply_overrides(tables, {"a.list.y.scale": 2, "b.c.d": 1}, "--set")
    assert edited == {"a": {"list": [{"name": "x"}, {"name": "y", "scale": 2}]}, "b": {"c": {"d": 1}}}
    assert tables == {"a": {"list": [{"name": "x"}, {"name": "y"}]}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["ddc.scale"], "--set ddc.scale: the value is missing"),
        (["scale=2"], "--set scale: name a section"),
        (["ddc.scale=1", "ddc.scale=2"], "--set ddc.scale: the key is given twice"),
        (["ddc.model.name=1"], "--set ddc.model.name: the key before 'name' holds one value"),
        (["ddc.scal=2"], "unknown key 'scal'. Did you mean 'scale'?"),
        (["ddc.scale=-1"], "With --set ddc.scale: "),
    ],
)
def test_invalid_override_names_key(options, expected, joulery, tmp_path):
    status, _, error = joulery("plan", whole_site.write_site(tmp_path), *(f"--set={option}" for option in options))
    assert status == 2 and expected in " ".join(error.split())


def test_overrides_are_applied_and_recorded(tmp_path):
    site = whole_site.write_site(tmp_path, **dict.fromkeys(whole_site.TABLES.keys() - {"attribution"}))
    overrides = {"attribution.static_watts": 90}
    run = execute_run(configure_site_run(site, tmp_path / "out", overrides=overrides))
    assert json.loads((run.folder / "summary.json").read_text())["overrides"] == overrides
    assert json.loads((run.folder / "run.json").read_text())["settings"]["attribution"]["static_watts"] == 90
