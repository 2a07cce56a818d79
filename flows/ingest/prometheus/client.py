"""The Prometheus client: chunked range queries with timeouts and retries. No other module has access to the token."""

import base64
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx
import numpy as np
import tenacity

from flows import progress
from flows.errors import SettingError, TransientError, wrap_input_errors
from flows.ingest.prometheus.query import Query
from flows.ingest.tables.limits import MAX_SERIES, MAX_STEPS
from simcore.arrays import Floats, Ints

Labels = tuple[tuple[str, str], ...]  # sorted, and without the metric's name
Matrix = dict[Labels, Floats]  # a value for each time: NaN if there is no sample, inf if the sample is not finite

_MAX_RESPONSE_BYTES = 256 << 20
_INITIAL_BACKOFF_S, _MAX_BACKOFF_S = 0.5, 30.0
_INITIAL_CHUNK_SIZE, _MAX_CHUNK_SIZE = 500, 10_000  # in steps; Prometheus rejects more than 11,000
_MAX_CHUNK_VALUES = 1_000_000
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)


class _RetryableError(Exception):
    """A request failed and may succeed later. `retry_after_s` is the response's Retry-After header."""

    def __init__(self, cause: str, retry_after_s: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after_s = retry_after_s


class _TooManySamplesError(SettingError):
    """The query exceeds the server's sample limit, which a shorter range may not."""


@dataclass
class PrometheusClient:
    """A connection to the server of `query`.

    Attributes:
        query: The address, expression, timeout and retry count.
        http_client: Sends the requests, with the Authorization header.
        secrets: The strings to redact from everything that the server returns.
        warnings: The distinct `warnings` of all responses so far.
        infos: The distinct `infos` of all responses so far.
    """

    query: Query
    http_client: httpx.Client
    secrets: list[str] = field(repr=False)
    warnings: list[str] = field(default_factory=list)
    infos: list[str] = field(default_factory=list)

    def query_range(self, expression: str, times_s: Ints) -> Matrix:
        """Evaluate `expression` at `times_s`, which are evenly spaced, in chunks from the newest to the oldest.

        The first chunk is short, because the number of series is unknown until then.

        Raises:
            TransientError: If the server is still unavailable after the last retry.
            SettingError: If the server rejects the query, or its response is invalid or too large.
        """
        matrix: Matrix = {}
        step_s = int(times_s[1] - times_s[0])
        stop, chunk_size, max_chunk_size = len(times_s), _INITIAL_CHUNK_SIZE, _MAX_CHUNK_SIZE
        while stop:
            progress.report_progress("Querying Prometheus", len(times_s) - stop, len(times_s))
            start = max(stop - chunk_size, 0)  # a range query includes both ends, so chunks must not share a time
            try:
                payload = self._query_with_retries(expression, int(times_s[start]), int(times_s[stop - 1]), step_s)
            except _TooManySamplesError:
                if stop - start == 1:
                    raise
                chunk_size = max_chunk_size = (stop - start) // 2
                continue
            self._merge_chunk(payload, matrix, times_s, start, stop)
            stop, chunk_size = start, min(max_chunk_size, _MAX_CHUNK_VALUES // max(len(matrix), 1))
        progress.report_progress("Querying Prometheus", 1)
        return matrix

    def _query_with_retries(self, expression: str, start_s: int, end_s: int, step_s: int) -> Any:
        query = self.query
        params = {
            "query": expression,
            "start": start_s,
            "end": end_s,
            "step": step_s,
            "timeout": query.timeout,
        }
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_RetryableError),
            stop=tenacity.stop_after_attempt(query.retries + 1),
            wait=_compute_backoff_s,
            sleep=time.sleep,
            before_sleep=lambda state: progress.logger.info("Prometheus %s; trying again", str(_get_error(state))),
            reraise=True,
        )
        try:
            return retrying(lambda: self._parse_response(*self._send_request(params)))
        except _RetryableError as error:
            attempts = f" in {query.retries + 1} tries" if query.retries else ""
            hint = "Check the address and the server, or raise timeout or retries"
            raise self._build_error(f"{error}{attempts}. {hint}", TransientError) from None

    def _send_request(self, params: dict[str, Any]) -> tuple[httpx.Response, bytes]:
        deadline_s, body = time.monotonic() + self.query.timeout, bytearray()
        timeout_error = _RetryableError(f"gave no answer within {self.query.timeout:g} s")
        try:
            with self.http_client.stream(
                "GET", f"{self.query.prometheus}/api/v1/query_range", params=params
            ) as response:
                for data in response.iter_bytes():
                    body += data
                    if time.monotonic() > deadline_s:  # the timeout of httpx applies to each read separately
                        raise timeout_error
                    if len(body) > _MAX_RESPONSE_BYTES:
                        limit = f"{_MAX_RESPONSE_BYTES >> 20} MiB"
                        raise self._build_error(f"sent over {limit}. Aggregate the series with sum(...)")
        except httpx.TimeoutException:
            raise timeout_error from None
        except httpx.RequestError as error:
            raise _RetryableError(f"could not be reached ({self._sanitize_message(error)})") from None
        except httpx.InvalidURL as error:
            raise self._build_error(f"cannot be queried ({error}). Correct the address, or shorten the query") from None
        return response, bytes(body)

    def _parse_response(self, response: httpx.Response, body: bytes) -> Any:
        status = response.status_code
        try:
            payload = json.loads(body)
        except ValueError, RecursionError:
            payload = None
        fields = payload if isinstance(payload, dict) else {}
        if status == 200 and fields.get("status") == "success":
            if fields.get("isPartial"):  # a VictoriaMetrics cluster omits the series of unavailable storage nodes
                raise _RetryableError("sent a partial response (isPartial: a storage node is unavailable)")
            return fields
        detail = f" ({self._sanitize_message(fields['error'])})" if fields.get("error") else ""
        if status in _RETRYABLE_STATUSES:
            header = response.headers.get("Retry-After", "")
            raise _RetryableError(
                f"answered with status {status}{detail}", float(header) if header.isdecimal() else 0.0
            )
        if status in (401, 403):
            hint = f"Check the token in {self.query.token_env}" if self.query.token_env else "Set token_env"
            raise self._build_error(f"denied access (status {status}). {hint}")
        if 300 <= status < 400:
            raise self._build_error(f"sent a redirect (status {status}), which is not followed. Use its final address")
        if "too many samples" in detail:
            raise self._build_error(f"rejected the query{detail}. Select fewer series", _TooManySamplesError)
        if detail:
            raise self._build_error(f"rejected the query{detail}. Correct it")
        raise self._build_error(f"did not send a Prometheus API response (status {status}). Check the address")

    def _merge_chunk(self, payload: Any, matrix: Matrix, times_s: Ints, start: int, stop: int) -> None:
        """Write the samples in `payload` to the indices from `start` to `stop` of `matrix`."""
        try:
            for messages, key in [(self.warnings, "warnings"), (self.infos, "infos")]:
                messages += [
                    text for text in map(self._sanitize_message, payload.get(key) or []) if text not in messages
                ]
            results = payload["data"]["result"] or []
            chunk = {self._parse_labels(series["metric"]): _parse_samples(series) for series in results}
        except AttributeError, KeyError, TypeError, ValueError:
            raise self._build_error("sent a result that is not a numeric matrix. Check the address and query") from None
        if len(chunk) < len(results):
            raise self._build_error("returned several metrics with the same labels. Select one metric, or sum them")
        count = len(matrix.keys() | chunk.keys())
        if count > MAX_SERIES or count * len(times_s) > MAX_STEPS:
            limits = f"the limits are {MAX_SERIES:,} series and {MAX_STEPS:,} steps in total"
            raise self._build_error(f"has {count:,} series for the query; {limits}. Aggregate them with sum(...)")
        for labels, (sample_times_s, values) in chunk.items():
            indices = np.round((sample_times_s - times_s[0]) / (times_s[1] - times_s[0]))
            in_chunk = (indices >= start) & (indices < stop)
            if labels not in matrix:
                matrix[labels] = np.full(len(times_s), np.nan)
            matrix[labels][indices[in_chunk].astype(int)] = np.where(np.isfinite(values), values, np.inf)[in_chunk]

    def _parse_labels(self, metric: dict[str, str]) -> Labels:
        return tuple(sorted((name, self._mask_secrets(value)) for name, value in metric.items() if name != "__name__"))

    def _mask_secrets(self, text: str) -> str:
        """A server or a proxy may echo the Authorization header."""
        for secret in self.secrets:
            text = text.replace(secret, "[token]")
        return text

    def _sanitize_message(self, message: object) -> str:
        return " ".join(self._mask_secrets(str(message)).split())[:300]

    def _build_error(self, problem: str, error_type: type[SettingError] = SettingError) -> SettingError:
        return error_type(f"Prometheus at {self.query.prometheus} {problem}.")


@contextmanager
def open_client(query: Query) -> Iterator[PrometheusClient]:
    """Open a client for the server of `query`.

    Raises:
        InputError: If the token or SSL_CERT_FILE is invalid.
    """
    headers, secrets = {}, []
    if query.token_env:
        token = _read_token(query.token_env)
        credentials = base64.b64encode(f"{query.user}:{token}".encode()).decode() if query.user else token
        headers, secrets = (
            {"Authorization": f"{'Basic' if query.user else 'Bearer'} {credentials}"},
            [credentials, token],
        )
    # A proxy from the environment could read an HTTP request, whereas it only tunnels an HTTPS one.
    with wrap_input_errors("SSL_CERT_FILE", OSError, hint="Set it to a certificate file, or unset it."):
        client = httpx.Client(headers=headers, timeout=query.timeout, follow_redirects=False, trust_env=query.is_https)
    with client:
        yield PrometheusClient(query, client, secrets)


def _get_error(state: tenacity.RetryCallState) -> Any:
    return state.outcome and state.outcome.exception()


def _compute_backoff_s(state: tenacity.RetryCallState) -> float:
    """Exponential backoff, with Retry-After as the lower bound."""
    backoff_s = tenacity.wait_exponential(multiplier=_INITIAL_BACKOFF_S)(state)
    return min(max(backoff_s, _get_error(state).retry_after_s), _MAX_BACKOFF_S)


def _read_token(variable: str) -> str:
    """Neither message includes `variable`, in case it is the token itself."""
    token = os.environ.get(variable, "").strip()
    if not token:
        raise SettingError("the environment variable is not set. Export it.", setting="token_env")
    if not re.fullmatch("[ -~]+", token):
        raise SettingError("the environment variable is not one line of ASCII. Export it again.", setting="token_env")
    return token


def _parse_samples(series: Any) -> Floats:
    """Return a row of times and a row of values. Prometheus sends values as strings, including "NaN" and "+Inf"."""
    return np.array([(float(time_s), float(value)) for time_s, value in series["values"]]).reshape(-1, 2).T
