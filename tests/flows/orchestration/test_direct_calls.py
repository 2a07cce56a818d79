"""A one-off flow runs without a server, unless the call requires Prefect's engine."""

import sys

import pytest
import whole_site
from prefect.context import TaskRunContext
from prefect.settings import PREFECT_API_URL, Settings, temporary_settings

from flows import FailedPlanError, InputError, plan_site, replan_site, steps
from flows.errors import TransientError
from flows.orchestration.detection import may_request_history


class ConnectionAttemptError(Exception):
    pass


@pytest.fixture(autouse=True)
def reject_connections(monkeypatch):
    def connect_to_server():
        raise ConnectionAttemptError

    monkeypatch.setattr("flows.orchestration.flow_run.connect_to_server", connect_to_server)


@pytest.fixture
def site(tmp_path):
    return whole_site.write_site(tmp_path, **dict.fromkeys(["power", "services", "ddc", "workflows", "batch"]))


def test_flow_runs_without_server_and_converts_arguments(site, tmp_path, caplog):
    run = plan_site.with_options(name="renamed")(str(site), str(tmp_path / "out"), seed="3")
    assert (run.passed, run.summary["seed"]) == (True, 3)
    assert "Writing the report: 100%" in caplog.messages


def test_failed_plan_raises_without_server(tmp_path):
    (tmp_path / "load.csv").write_text("time,watts\n" + "".join(f"{3600 * hour},100\n" for hour in range(48)))
    (tmp_path / "site.toml").write_text('[power]\nload = "load.csv"\ncap_w = 10')
    with pytest.raises(FailedPlanError) as error:
        plan_site(tmp_path / "site.toml", tmp_path / "out")
    assert (error.value.run.folder / "report.html").is_file()


@pytest.mark.parametrize(
    "options",
    [{"retries": 1}, {"timeout_seconds": 60}, {"on_failure": [print]}, {"on_running": [print]}, {"log_prints": True}],
    ids=lambda options: next(iter(options)),
)
def test_engine_option_requires_server(site, options):
    with pytest.raises(ConnectionAttemptError):
        plan_site.with_options(**options)(site)


def test_recorded_calls_require_server(site, tmp_path, monkeypatch):
    with pytest.raises(ConnectionAttemptError):
        plan_site(site, return_state=True)
    with pytest.raises(ConnectionAttemptError):
        replan_site.with_options(name="renamed")(site, tmp_path / "out")
    with temporary_settings({PREFECT_API_URL: "http://127.0.0.1/api"}), pytest.raises(ConnectionAttemptError):
        plan_site(site)
    with monkeypatch.context() as patch, pytest.raises(ConnectionAttemptError):
        patch.setattr(TaskRunContext, "get", object)
        plan_site(site)
    monkeypatch.setenv("PREFECT_SERVER_EPHEMERAL_ENABLED", "true")
    with pytest.raises(ConnectionAttemptError):
        plan_site(site)


@pytest.mark.parametrize(
    ("errors", "expected_delays_s", "passes"),
    [
        ([TransientError("busy")] * 2, [10, 30], True),
        ([TransientError("busy")] * 3, [10, 30], False),
        ([InputError("invalid")], [], False),
    ],
)
def test_only_transient_errors_are_retried(site, tmp_path, monkeypatch, errors, expected_delays_s, passes):
    remaining_errors, delays_s, fetch_queries = list(errors), [], steps.fetch_queries

    def fetch_after_failures(settings, directory):
        if remaining_errors:
            raise remaining_errors.pop()
        return fetch_queries(settings, directory)

    monkeypatch.setattr(steps, "fetch_queries", fetch_after_failures)
    monkeypatch.setattr("time.sleep", delays_s.append)
    if passes:
        assert plan_site(site, tmp_path / "out").passed
    else:
        with pytest.raises(type(errors[0]), match=errors[0].problem):
            plan_site(site, tmp_path / "out")
    assert (delays_s, remaining_errors) == (expected_delays_s, [])


@pytest.mark.parametrize(
    ("name", "template"),
    [
        (".env", "PREFECT_API_URL={}"),
        ("prefect.toml", 'api.url = "{}"'),
        ("pyproject.toml", '[tool]\nprefect.api.url = "{}"'),
        ("home/profiles.toml", 'active = "mine"\nprofiles.mine.PREFECT_API_URL = "{}"'),
        ("PREFECT_API_URL", None),
    ],
)
def test_every_source_of_server_url_is_detected(tmp_path, monkeypatch, name, template):
    def detect_without_prefect():
        with monkeypatch.context() as patch:
            patch.delitem(sys.modules, "prefect")
            return may_request_history()

    url = "http://127.0.0.1/api"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    (tmp_path / "pyproject.toml").write_text('project.dependencies = ["prefect"]')
    assert not detect_without_prefect()
    if template:
        (tmp_path / name).write_text(template.format(url))
    else:
        monkeypatch.setenv(name, url)
    assert (detect_without_prefect(), Settings().api.url) == (True, url)
