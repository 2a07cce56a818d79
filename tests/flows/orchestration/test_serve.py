"""`joulery serve`, with the real Prefect server that it starts on 127.0.0.1."""

import base64
import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import psutil
import pytest
import whole_site
from served_pages import MARKUP, WIDTHS_PX, check_login_is_required, check_served_pages
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from benchmarks.browser import CHROMIUM, MISSING_CHROMIUM, launch_browser
from flows.errors import InputError
from flows.orchestration.serving import parse_schedule
from flows.outputs.history import list_kept_runs
from flows.outputs.run_directory import hash_file, read_manifest
from flows.outputs.served_directory import acquire_serve_lock

YEARLY = "0 0 1 1 *"  # so that no run falls due during the tests
DEPENDENCIES = {
    "read parameters": set(),
    "fetch services": set(),
    "ingest services": {"fetch services"},
    "check services": {"fetch services", "ingest services"},
    "fetch power": set(),
    "ingest power": {"check services", "fetch power"},
    "forecast services": {"check services"},
    "plan services": {"check services", "forecast services"},
    "optimize services": {"check services", "forecast services"},
    "simulate services": {"check services", "optimize services"},
    "tabulate services": {"check services", "forecast services", "optimize services", "simulate services"},
    "validate site": {"ingest power", "forecast services", "plan services"},
    "score previous forecast": {"check services"},
    "export": {"plan services", "validate site"},
    "write run directory": {"export", "score previous forecast"},
    "publish artifacts": {"write run directory"},
}


LOW_CAP_W = 10


class RetryingTransport(httpx.HTTPTransport):
    """Retries on status 503, as Prefect's clients do. The server responds with it while its SQLite file is locked."""

    def handle_request(self, request):
        for _ in range(20):
            if (response := super().handle_request(request)).status_code != httpx.codes.SERVICE_UNAVAILABLE:
                break
            response.read()
            time.sleep(0.25)
        return response


@dataclass
class ServedSite:
    """A served site with one scheduled run that passed, and one what-if run whose cap of `LOW_CAP_W` failed it."""

    process: subprocess.Popen
    directory: Path
    output_lines: list[str]
    address: str
    user: str
    password: str
    api: httpx.Client
    scheduled_id: str = ""
    what_if_id: str = ""

    def read_records(self, resource, **flow_run_filter):
        return self.api.post(f"/{resource}/filter", json={"flow_runs": flow_run_filter}).raise_for_status().json()

    def read_deployments(self):
        return {deployment["name"]: deployment for deployment in self.api.post("/deployments/filter").json()}

    def run_what_if(self, run_name, **parameters):
        """Return the flow run once it has ended."""
        (deployment,) = [value for name, value in self.read_deployments().items() if name.startswith("what-if-")]
        body = {"name": run_name, "parameters": parameters}
        response = self.api.post(f"/deployments/{deployment['id']}/create_flow_run", json=body)
        final_filter = {
            "id": {"any_": [response.raise_for_status().json()["id"]]},
            "state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}},
        }
        return wait_until(lambda: self.read_records("flow_runs", **final_filter))[0]


@pytest.fixture(scope="module")
def served_site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    sections = dict.fromkeys(["attribution", "ddc", "workflows", "batch"])
    whole_site.write_site(directory, services={"validate_last": "1min"}, **sections)
    command = [Path(sys.executable).with_name("joulery"), "serve", "site.toml", "--cron", YEARLY, "--out", "live"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PREFECT", "DO_NOT"))}
    with subprocess.Popen(
        [*command, "--port", "0"],
        cwd=directory,
        env=environment | {"PREFECT_HOME": str(directory / "home"), "XDG_STATE_HOME": str(directory / "state")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            lines = [process.stdout.readline() for _ in range(6)]
            assert lines[5].endswith(": Completed\n"), lines
            address = re.fullmatch(r"Prefect's UI: (http://127\.0\.0\.1:\d+)\n", lines[1])[1]
            user, password = (directory / "state/joulery/password").read_text().strip().split(":")
            options = {"transport": RetryingTransport(), "trust_env": False, "timeout": 60}
            with httpx.Client(base_url=f"{address}/api", auth=(user, password), **options) as api:
                site = ServedSite(process, directory, lines, address, user, password, api)
                site.run_what_if(MARKUP, cap_w=LOW_CAP_W)
                site.what_if_id, site.scheduled_id = [run.id for run in list_kept_runs(directory / "live")]
                yield site
        finally:
            process.kill()


def wait_until(condition, timeout_s=300):
    deadline_s = time.monotonic() + timeout_s
    while time.monotonic() < deadline_s:
        if value := condition():
            return value
        time.sleep(0.25)
    pytest.fail(f"the condition on line {condition.__code__.co_firstlineno} was not met within {timeout_s} s")


def check_rejected_requests(api, address, auth_string, deployment_id):
    """Pause the schedule and create a run without the password, with a wrong one, and from a foreign origin."""
    path = f"/deployments/{deployment_id}"
    requests = [
        (f"{path}/pause_deployment", {}),
        (f"{path}/create_flow_run", {"name": "requested"}),
    ]
    foreign_origins = ["http://other.invalid", "null", "http://127.0.0.1:1", f"{address}.other.invalid"]
    rejections = [({"auth": None}, 401), ({"auth": ("joulery", "wrong")}, 401)]
    rejections += [({"headers": {"Origin": origin}}, 403) for origin in foreign_origins]
    for options, expected_status in rejections:
        assert [api.post(url, json=body, **options).status_code for url, body in requests] == [expected_status] * 2

    def count_requested_runs():
        return api.post("/flow_runs/count", json={"flow_runs": {"name": {"any_": ["requested"]}}}).json()

    deployment = api.get(path).json()
    assert (deployment["paused"], deployment["schedules"][0]["active"], count_requested_runs()) == (False, True, 0)
    tunnel = {"Host": "localhost:9999", "Origin": "http://localhost:9999"}
    body = {"name": "requested", "state": {"type": "CANCELLED"}}
    assert api.post(f"{path}/create_flow_run", json=body, headers=tunnel).is_success
    assert count_requested_runs() == 1

    def open_websocket(origin, token):
        url = f"{address.replace('http', 'ws')}/api/events/out"
        with connect(url, origin=origin, subprotocols=["prefect"], proxy=None, open_timeout=60) as websocket:
            websocket.send(json.dumps({"type": "auth", "token": token}))
            return json.loads(websocket.recv(60))["type"]

    assert open_websocket(address, auth_string) == "auth_success"
    with pytest.raises(InvalidStatus, match="403"):
        open_websocket("http://other.invalid", auth_string)
    with pytest.raises(ConnectionClosed):
        open_websocket(address, "joulery:wrong")


def test_scheduled_run_is_recorded(served_site):
    api, read_records, lines = served_site.api, served_site.read_records, served_site.output_lines
    (run,) = read_records("flow_runs", name={"any_": [re.search("'(.*)'", lines[5])[1]]})
    of_run = {"id": {"any_": [run["id"]]}}
    assert run["state_name"] == "Completed"
    assert {flow["name"] for flow in api.post("/flows/filter").json()} == {"replan-site", "plan-site", "plan-services"}
    deployments = served_site.read_deployments()
    assert len(deployments) == 3, "the names are not distinct"
    schemas = [deployment["parameter_openapi_schema"]["properties"] for deployment in deployments.values()]
    assert sorted(map(sorted, schemas)) == [
        ["cache", "cap_w", "overrides", "seed"],
        ["cache", "seed"],
        ["seed", "settings"],
    ]

    wait_until(
        lambda: (
            sum(task["state_name"] == "Completed" for task in read_records("task_runs", **of_run)) > len(DEPENDENCIES)
        )
    )
    tasks = {task["id"]: task for task in read_records("task_runs", **of_run)}
    graph = {
        task["name"]: {
            tasks[source["id"]]["name"]
            for parameter, sources in task["task_inputs"].items()
            for source in sources
            if parameter != "__parents__"
        }
        for task in tasks.values()
        if task["name"] != "train model"  # its arguments are derived within "forecast services"
    }
    assert graph == DEPENDENCIES
    nodes = api.get(f"/flow_runs/{run['id']}/graph-v2").json()["nodes"]
    assert len(nodes) == len(tasks) and all(node["start_time"] for _, node in nodes)  # else the UI draws no graph
    report_path = f"/joulery/runs/{served_site.scheduled_id}/report.html"
    assert api.get(f"{served_site.address}/joulery/flow-runs/{run['id']}").headers["location"] == report_path
    logs = {"logs": {"flow_run_id": of_run["id"]}}
    wait_until(lambda: "Planning: 100%" in [log["message"] for log in api.post("/logs/filter", json=logs).json()])

    artifacts = {artifact["key"]: artifact["data"] for artifact in read_records("artifacts", **of_run)}
    assert set(artifacts) == {
        "progress",
        "headline",
        "site-power",
        "exports",
        "services",
        "previous-forecast",
        "report",
    }
    assert artifacts["progress"] == 100
    assert "Energy saved" in [row["Figure"] for row in json.loads(artifacts["headline"])]
    assert f"({report_path})" in artifacts["report"]
    assert (served_site.directory / "live/exports/joulery.prom").is_file()


def test_failed_what_if_links_its_report_and_publishes_nothing(served_site):
    output_directory = served_site.directory / "live"
    what_if, current = list_kept_runs(output_directory)
    assert (what_if.passed, what_if.baseline_id, current.is_current) == (False, current.id, True)
    assert read_manifest(what_if.directory)["settings"]["power"]["cap_w"] == LOW_CAP_W
    manifest = read_manifest(output_directory)
    assert manifest == read_manifest(current.directory) and not (output_directory / "failed").exists()
    assert all(hash_file(output_directory / name) in hashes for name, hashes in manifest["files"].items())

    of_run = {"id": {"any_": [what_if.flow_run_id]}}
    assert served_site.read_records("flow_runs", **of_run)[0]["state_name"] == "Failed"
    artifacts = {artifact["key"]: artifact["data"] for artifact in served_site.read_records("artifacts", **of_run)}
    assert "current plan" in artifacts["comparison"]
    paths = re.findall(r"\((/.*)\)", artifacts["report"])
    assert paths[:2] == [
        f"/joulery/runs/{what_if.id}/report.html",
        f"/joulery/compare?run={current.id}&run={what_if.id}",
    ]
    assert [served_site.api.get(f"{served_site.address}{path}").status_code for path in paths] == [200] * 3


def test_verdicts_are_emitted_as_events(served_site):
    def read_events(name):
        return served_site.api.post("/events/filter", json={"filter": {"event": {"name": [name]}}}).json()["events"]

    (failed,) = wait_until(lambda: read_events("joulery.plan.failed"))
    assert failed["resource"]["joulery.flow"] == "plan-site" and failed["payload"]["failures"]
    assert failed["payload"]["report"] == f"{served_site.address}/joulery/runs/{served_site.what_if_id}/report.html"
    assert [event["resource"]["joulery.flow"] for event in read_events("joulery.plan.passed")] == ["replan-site"]


def test_misspelt_parameter_fails_the_run(served_site):
    run = served_site.run_what_if("misspelt", cap_watts=5000)
    assert run["state_name"] == "Failed"
    assert "cap_watts = 5000" in run["state"]["message"] and "Did you mean 'cap_w'?" in run["state"]["message"]


def test_server_rejects_unauthorized_requests(served_site):
    api, address, password = served_site.api, served_site.address, served_site.password
    assert api.get(f"{address}/joulery/current", auth=None).status_code == 401
    assert "<title>Prefect" in api.get(f"{address}/v2/").text
    assert api.get("/collections/views/aggregate-worker-metadata").json() == {}  # and not fetched from GitHub
    assert api.get("/admin/settings").json()["server"]["analytics_enabled"] is False
    assert "access-control-allow-origin" not in api.get("/health", headers={"Origin": "http://other.invalid"}).headers
    assert api.get("/health", headers={"Host": "other.invalid"}).status_code == 400
    (deployment,) = [deployment for deployment in served_site.read_deployments().values() if deployment["schedules"]]
    check_rejected_requests(api, address, f"{served_site.user}:{password}", deployment["id"])
    assert password not in api.get("/admin/settings").text
    with pytest.raises(InputError, match="another `joulery serve`"), acquire_serve_lock(served_site.directory / "live"):
        pass


@pytest.mark.skipif(not CHROMIUM, reason=MISSING_CHROMIUM)
def test_served_pages_work_in_browser(served_site, subtests):
    with launch_browser() as browser:
        check_login_is_required(browser, served_site)
        for width_px in WIDTHS_PX:
            with subtests.test(width_px=width_px):
                check_served_pages(browser, served_site, width_px)


def test_overdue_runs_are_skipped_and_ctrl_c_stops_all_processes(served_site):
    """This stops the server, so it is the last test that uses it."""
    serving, tmp_path, lines = served_site.process, served_site.directory, served_site.output_lines
    user, password, password_file = served_site.user, served_site.password, tmp_path / "state/joulery/password"
    assert lines[2].endswith(f" {password_file}\n") and password_file.stat().st_mode & 0o777 == 0o600
    (deployment,) = [deployment for deployment in served_site.read_deployments().values() if deployment["schedules"]]
    assert deployment["schedules"][0]["schedule"]["cron"] == YEARLY
    due = datetime.now(UTC)
    backfill = {"start_time": (due - timedelta(days=3 * 366)).isoformat(), "end_time": due.isoformat(), "min_runs": 3}
    served_site.api.post(f"/deployments/{deployment['id']}/schedule", json=backfill).raise_for_status()
    wait_until(lambda: served_site.read_records("flow_runs", state={"name": {"any_": ["Skipped"]}}))
    (running,) = served_site.read_records("flow_runs", state={"type": {"any_": ["RUNNING"]}})
    assert running["auto_scheduled"]
    children = psutil.Process(serving.pid).children(recursive=True)
    command_lines = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"]) if process in children]
    os.killpg(serving.pid, signal.SIGINT)
    output = "".join(lines) + serving.communicate(timeout=120)[0]
    assert "Traceback" not in output and password not in output + str(command_lines)
    secrets = [password.encode(), base64.b64encode(f"{user}:{password}".encode())]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert tmp_path / "live/.joulery/prefect/prefect.db" in files
    assert [path for path in files if any(secret in path.read_bytes() for secret in secrets)] == [password_file]
    assert (serving.returncode, psutil.wait_procs(children, timeout=30)[1]) == (0, [])
    assert not (tmp_path / "home/prefect.db").exists(), "a temporary server was started too"


@pytest.mark.parametrize(
    ("cron", "zone", "option"),
    [("hourly", "UTC", "--cron"), ("0 0 30 2 *", "UTC", "--cron"), ("0 * * * *", "Europe/Nowhere", "--time-zone")],
)
def test_invalid_schedule_is_rejected(cron, zone, option):
    with pytest.raises(InputError, match=option):
        parse_schedule(cron, zone)
