"""The parameters and forms of served deployments, without a server."""

import pytest
import whole_site

from flows.errors import InputError
from flows.orchestration.deployments import DeploymentConfig


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return DeploymentConfig(whole_site.write_site(tmp_path / "mysite"), tmp_path / "live")


def get_default_settings(config):
    return {item.section_name: item.parameters["settings"] for item in config.list_deployments() if item.section_name}


def test_default_parameters_are_valid(config):
    settings = get_default_settings(config)
    assert list(settings) == ["attribution", "services", "ddc", "workflows", "batch"]
    for name, keys in settings.items():
        assert config.configure_section_run(name, {"settings": keys}).sections[0].name == name
    parameters = {"site": "mysite/site.toml", "out": "live", "seed": 3}
    assert config.parse_scheduled_parameters(parameters).seed == 3


def test_defaults_that_the_form_submits_stay_unset(config):
    keys = get_default_settings(config)["batch"] | {"devices": 1, "sweep": None, "applications": {}}
    assert "devices" not in config.configure_section_run("batch", {"settings": keys}).settings["batch"].model_fields_set
    with pytest.raises(InputError, match=r"^With node = 5: .*Did you mean 'nodes'"):
        config.configure_section_run("batch", {"settings": keys | {"node": 5}})


def test_names_are_distinct_and_every_field_is_described(config):
    deployments = list(config.list_deployments())
    assert len({deployment.name for deployment in deployments}) == len(deployments) == 7
    for schema in (deployment.form_schema for deployment in deployments):
        for model in (schema, *schema["definitions"].values()):
            fields = {key: field for key, field in model.get("properties", {}).items() if key != "settings"}
            assert [key for key, field in fields.items() if not field.get("description")] == [], model["title"]
    batch_fields = deployments[-1].form_schema["definitions"]["NodeTypeSettings"]["properties"]
    assert "in W" in batch_fields["idle_w"]["description"] and "seconds" in batch_fields["boot"]["description"]


def test_what_if_cap_replaces_cap_file(config):
    run_config = config.configure_what_if_run({"cap_w": 50_000, "overrides": {"services": {"scale": 2}}})
    assert (run_config.site.power.cap, run_config.site.power.cap_w) == (None, 50_000)
    assert run_config.settings["services"].scale == 2
    assert run_config.output_directory.parts[0] == "runs" and run_config.failed_directory is None


@pytest.mark.parametrize(
    "spelling", ["cap.csv", "./cap.csv", "../mysite/cap.csv", "mysite/cap.csv", "link/cap.csv", "~/cap.csv"]
)
def test_own_file_is_accepted_in_any_spelling(config, tmp_path, monkeypatch, spelling):
    (tmp_path / "link").symlink_to(config.site.parent)
    monkeypatch.setenv("HOME", str(config.site.parent))
    expected_path = config.site.with_name("cap.csv")
    for value in (spelling, {"path": spelling, "unit": "W"}):
        assert config.configure_what_if_run({"overrides": {"power.cap": value}}).site.power.cap.samefile(expected_path)
        keys = get_default_settings(config)["batch"] | {"cap": value}
        assert config.configure_section_run("batch", {"settings": keys}).settings["batch"].cap.samefile(expected_path)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("services", "demand", "other.csv"),
        ("batch", "cap", "../cap.csv"),
        ("ddc", "profile", "other.toml"),
        ("ddc", "known", "other.csv"),
        ("services", "pretrained", "example/model"),
        ("services", "user_policies", {"mine": "policy.py:place"}),
        ("ddc", "demand", {"prometheus": "http://127.0.0.1:1", "query": "up", "last": "1h"}),
    ],
)
def test_other_source_is_rejected_with_allowed_paths(config, section, key, value):
    expected_message = rf"{key} = .*A served flow.*allowed paths are: .*mysite/cap\.csv"
    with pytest.raises(InputError, match=expected_message):
        config.configure_what_if_run({"overrides": {f"{section}.{key}": value}})
    with pytest.raises(InputError, match=expected_message):
        config.configure_section_run(section, {"settings": get_default_settings(config)[section] | {key: value}})


@pytest.mark.parametrize(
    ("parameters", "expected_message"),
    [
        ({"sed": 7}, "sed = 7.*Did you mean 'seed'"),
        ({"seed": "seven"}, "seed is 'seven'"),
        ({"cap_w": -5}, "cap_w is -5"),
        ({"overrides": {"power.marign": 0.2}}, r"power\.marign = 0\.2.*Did you mean 'margin'"),
        ({"overrides": {"powr.margin": 0.2}}, r"powr\.margin = 0\.2.*Did you mean 'power'"),
        ({"overrides": {"power.pue": 0.5}}, r"pue is 0\.5"),
        ({"cap_w": 1, "overrides": {"power.cap_w": 2}}, "both set"),
        ({"site": "other.toml"}, "keeps its site"),
        ({"out": "live"}, "keeps its out"),
        ({"policies": {"mine": "policy.py:place"}}, "keeps its policies"),
    ],
)
def test_invalid_parameter_is_named(config, parameters, expected_message):
    with pytest.raises(InputError, match=expected_message):
        config.configure_what_if_run(parameters)
