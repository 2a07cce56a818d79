"""Tests against a mock server on 127.0.0.1 that fails, stalls, redirects and echoes the token."""

import base64
import json
import logging
import os
import threading
from compression import zstd
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pandas as pd
import pytest

from flows import InputError
from flows.errors import TransientError
from flows.ingest.formats.demand_columns import Trace
from flows.ingest.prometheus import client as prometheus
from flows.settings import parse_settings
from flows.site.site_file import parse_site
from flows.sources import fetch_queries
from flows.workloads.services.demand import gather_demand

TOKEN = "s3cret-Token.for/tests"
RATE = "sum(rate(requests_total[1m]))"


def build_matrix_response(params, labels=({},), **overrides):
    """Respond with a constant rate of 7 requests per second."""
    values = [[time_s, "7"] for time_s in range(int(params["start"]), int(params["end"]) + 1, int(params["step"]))]
    result = [{"metric": label_set, "values": values} for label_set in labels]
    return 200, {"status": "success", "data": {"resultType": "matrix", "result": result}, **overrides}, {}


def build_error_handler(status, error="", **headers):
    return lambda _: (status, {"status": "error", "error": error}, headers)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        params = dict(parse_qsl(urlsplit(self.path).query), authorization=self.headers["Authorization"])
        self.server.requests.append(params)
        responders = self.server.responders
        if response := (responders.pop(0) if len(responders) > 1 else responders[0])(params):
            status, body, headers = response
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def start_server():
    """Start a server that calls the responders in order and repeats the last. A None response closes the connection."""
    servers = []

    def create_server(*responders):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.responders, server.requests, server.address = (
            list(responders),
            [],
            f"http://127.0.0.1:{server.server_port}",
        )
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        return server

    yield create_server
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(autouse=True)
def sleeps_s(monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", TOKEN)
    durations_s = []
    monkeypatch.setattr(
        prometheus, "time", SimpleNamespace(sleep=durations_s.append, monotonic=prometheus.time.monotonic)
    )
    return durations_s


def build_query_keys(server, **overrides):
    return {"prometheus": server.address, "query": RATE, "last": "2h"} | overrides


@pytest.fixture
def fetch_demand(tmp_path):
    return lambda server, **overrides: fetch_queries(
        parse_settings(Trace, {"demand": build_query_keys(server, **overrides)}, "site"), tmp_path
    )


def test_chunks_cover_each_time_once_within_step_limit(start_server, fetch_demand):
    server = start_server(build_matrix_response)
    table = pd.read_csv(fetch_demand(server, last="25000s", step="1s").settings.demand)
    chunks = sorted((int(params["start"]), int(params["end"])) for params in server.requests)
    assert max(end - start for start, end in chunks) <= 11_000
    assert [start for start, _ in chunks[1:]] == [end + 1 for _, end in chunks[:-1]]
    assert (len(table), set(table["requests_per_second"])) == (25_000, {7})


def test_transient_errors_retry_with_backoff(start_server, fetch_demand, sleeps_s):
    server = start_server(
        build_error_handler(503), lambda _: None, build_error_handler(429, Retry_After="9"), build_matrix_response
    )
    assert len(pd.read_csv(fetch_demand(server).settings.demand)) == 120
    assert sleeps_s == [0.5, 1, 9]


def test_partial_response_is_retried(start_server, fetch_demand, sleeps_s):
    server = start_server(
        lambda params: build_matrix_response(params, isPartial=True),
        lambda params: build_matrix_response(params, [{"pod": "a"}, {"pod": "b"}], isPartial=False),
    )
    assert set(pd.read_csv(fetch_demand(server).settings.demand)["requests_per_second"]) == {14}
    assert sleeps_s == [0.5]


def test_backoff_and_retry_after_are_capped(start_server, fetch_demand, sleeps_s):
    server = start_server(build_error_handler(429, Retry_After="3600"), build_error_handler(503))
    with pytest.raises(TransientError, match="status 503 in 9 tries"):
        fetch_demand(server, retries=8)
    assert sleeps_s == [30, 1, 2, 4, 8, 16, 30, 30]


def test_stalled_server_times_out(start_server, fetch_demand):
    released = threading.Event()
    server = start_server(lambda _: released.wait() and None)
    try:
        with pytest.raises(InputError, match=r"no answer within 0\.05 s in 2 tries"):
            fetch_demand(server, timeout="50ms", retries=1)
    finally:
        released.set()


@pytest.mark.parametrize(
    ("responder", "attempt_count", "message"),
    [
        (build_error_handler(502), 4, "status 502 in 4 tries"),
        (lambda params: build_matrix_response(params, isPartial=True), 4, "partial response"),
        (build_error_handler(400, "parse error"), 1, r"rejected the query \(parse error\)"),
        (build_error_handler(401), 1, "Set token_env"),
        (lambda _: (200, b"<html>Sign in</html>", {}), 1, "did not send a Prometheus API response"),
        (lambda _: (200, {"status": "success", "data": {"result": [{"metric": {}}]}}, {}), 1, "not a numeric matrix"),
        (lambda params: build_matrix_response(params, []), 1, "fewer than two finite values"),
        (lambda params: build_matrix_response(params, [{"__name__": "a"}, {"__name__": "b"}]), 1, "several metrics"),
        (
            lambda params: build_matrix_response(params, [{"pod": str(n)} for n in range(prometheus.MAX_SERIES + 1)]),
            1,
            "Aggregate them",
        ),
    ],
)
def test_only_transient_errors_are_retried(start_server, fetch_demand, responder, attempt_count, message):
    server = start_server(responder)
    with pytest.raises(InputError, match=message) as error:
        fetch_demand(server, last="3min")
    assert (len(server.requests), error.type is TransientError) == (attempt_count, attempt_count > 1)


def test_server_warning_is_reported_once(start_server, fetch_demand):
    server = start_server(lambda params: build_matrix_response(params, warnings=["a store is down"]))
    assert fetch_demand(server, last="1d").results[0].warnings == [
        "Prometheus warned, so its data may be incomplete: a store is down"
    ]
    assert len(server.requests) > 1


def test_services_use_own_or_section_query(start_server, tmp_path):
    server = start_server(build_matrix_response)
    service = {"name": "own", "demand": build_query_keys(server, unit="requests/min")}
    tables = {
        "services": {"demand": build_query_keys(server), "fat_tree_k": 4, "service": [{"name": "shared"}, service]}
    }
    settings = fetch_queries(parse_site(tables, tmp_path / "site.toml").sections[0].settings, tmp_path).settings
    demand, _ = gather_demand(settings.list_services())
    assert {name: values.mean() for name, values in demand.values.items()} == pytest.approx({"shared": 420, "own": 7})


@pytest.mark.parametrize(
    ("user", "header"),
    [(None, f"Bearer {TOKEN}"), ("me", f"Basic {base64.b64encode(f'me:{TOKEN}'.encode()).decode()}")],
)
def test_echoed_token_is_redacted_from_errors_and_logs(start_server, fetch_demand, caplog, user, header):
    server = start_server(lambda params: build_error_handler(503, f"{params['authorization']} is {TOKEN}")(params))
    with caplog.at_level(logging.DEBUG), pytest.raises(InputError, match=r"\[token\] is \[token\]") as error:
        fetch_demand(server, token_env="TEST_TOKEN", user=user)
    assert {params["authorization"] for params in server.requests} == {header}
    assert "trying again" in caplog.text
    assert not [secret for secret in (TOKEN, header) if secret in caplog.text + str(error.getrepr(style="native"))]


def test_token_is_not_sent_to_redirect_target_or_proxy(start_server, fetch_demand, monkeypatch):
    other = start_server(build_matrix_response)
    monkeypatch.setenv("http_proxy", other.address)
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(InputError, match="sent a redirect"):
        fetch_demand(
            start_server(build_error_handler(307, Location=f"{other.address}/api/v1/query_range")),
            token_env="TEST_TOKEN",
        )
    assert other.requests == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"token": TOKEN}, "accept no token or password"),
        ({"token_env": TOKEN}, "name of an environment variable"),
        ({"prometheus": f"https://me:{TOKEN}@127.0.0.1"}, "no user, password or parameters"),
        ({"prometheus": "http://prometheus.invalid", "token_env": "TEST_TOKEN"}, "unencrypted"),
        ({"prometheus": "127.0.0.1:9090"}, "not an HTTP or HTTPS URL"),
        ({"step": "1.5s"}, "whole number of seconds"),
        ({"last": "400d", "step": "1s"}, "Make it 2 to 2,000,000"),
        ({"end": "2020-01-01T00:00:00"}, "no time zone"),
        ({"lats": "1h"}, "unknown key 'demand.lats'. Did you mean 'last'"),
    ],
)
def test_invalid_keys_are_rejected_without_leaking_secret(overrides, message):
    with pytest.raises(InputError, match=message) as error:
        parse_settings(
            Trace, {"demand": {"prometheus": "http://127.0.0.1", "query": RATE, "last": "1h"} | overrides}, "site"
        )
    assert TOKEN not in str(error.value)


@pytest.mark.parametrize(("value", "message"), [("", "is not set"), (f"{TOKEN}\nmore", "not one line")])
def test_invalid_token_is_rejected_before_any_request(start_server, fetch_demand, monkeypatch, value, message):
    server = start_server(build_matrix_response)
    monkeypatch.setenv("TEST_TOKEN", value)
    with pytest.raises(InputError, match=message) as error:
        fetch_demand(server, token_env="TEST_TOKEN")
    assert (TOKEN in str(error.value), server.requests) == (False, [])


def test_plan_leaks_no_token_to_output_history_cache_or_run_directory(
    start_server, joulery, tmp_path, monkeypatch, caplog, record_history
):
    server = start_server(
        lambda params: build_matrix_response(params, [{"seen": TOKEN}], warnings=[f"saw {params['authorization']}"])
    )
    query = ", ".join(
        f"{key} = {json.dumps(value)}" for key, value in build_query_keys(server, token_env="TEST_TOKEN").items()
    )
    (tmp_path / "site.toml").write_text(
        f'[ddc]\ndemand = {{ {query} }}\nmodel = "last-value"\nhorizon = 4\nvalidate_last = "2min"\n'
        'policies = ["plan"]\nsolver_time_limit = 0\n'
    )
    monkeypatch.setenv("JOULERY_CACHE", str(tmp_path / "cache"))
    with caplog.at_level(logging.DEBUG):
        result = joulery("plan", tmp_path / "site.toml", "--out", tmp_path / "out")
    assert (result.status, "saw Bearer [token]" in result.out) == (0, True), result.err
    assert TOKEN not in result.out + result.err + caplog.text
    for directory in (tmp_path / "out", Path(os.environ["PREFECT_HOME"])):
        written = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
        assert (str(tmp_path).encode() in written, TOKEN.encode() in written) == (True, False)
    records = [json.loads(path.read_bytes()) for path in (tmp_path / "cache/results").iterdir()]
    cached = b"".join(zstd.decompress(base64.b64decode(record["result"])) for record in records)
    assert (b"policies.csv" in cached, TOKEN.encode() in cached) == (True, False)
